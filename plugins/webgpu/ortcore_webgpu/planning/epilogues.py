"""Making a chain part of the kernel whose result it reads, so that this is never stored."""

from collections.abc import Collection, Sequence

from ortcore.plugin import Buffer, Launch, buffer_users


def fuse_epilogues(launches: Sequence[Launch], outputs: Collection[Buffer]) -> list[Launch]:
    """A fused launch runs in its chain's place, where the chain's other inputs are ready."""
    users, fused = buffer_users(launches), dict(enumerate(launches))
    for at, launch in enumerate(launches):
        chain = launch.work.elementwise
        for position, view in enumerate(chain.views[1:] if chain else ()):
            writer, *readers = users.get(view.buffer, [at])
            if readers != [at] or view.buffer in outputs:
                continue
            kernel = fused[writer].work if writer in fused else None
            is_source = kernel and kernel.emits and kernel.writes["out"].buffer is view.buffer
            if is_source and (dispatch := chain.after(kernel, position)):
                del fused[writer]
                fused[at] = dispatch.launch()
                break
    return list(fused.values())
