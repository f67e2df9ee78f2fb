"""All that calls wgpu: adapters, devices, buffers and commands."""
