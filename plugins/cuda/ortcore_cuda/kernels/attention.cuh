// What both attention kernels compute, without ever storing the scores:
//
//   softmax(capped((q_scale Q) (k_scale K)' * scale / divisor) + mask) V
//
// The `group` query heads that share a head of K and V are taken together, so that it is read once:
// a row is a query of one of them. A block takes a tile of rows, and one of `parts` of their keys.
// With several parts it writes `partial`, which merge_parts.cu reads, and not `out`.
// Strides are by batch, head, position, column.

struct Args {
  T* out;
  float* partial;
  const T* q;
  const T* k;
  const T* v;
  const Mask* mask;
  const int* last_keys;
  const T* sinks;
  i64 out_strides[4];
  i64 q_strides[4];
  i64 k_strides[4];
  i64 v_strides[4];
  i64 mask_strides[4];
  i64 blocks;
  i64 parts;
  i64 kv_heads;
  i64 group;
  i64 queries;
  i64 keys;
  i64 head_size;
  i64 value_size;
  i64 first_position;
  i64 left;
  i64 right;
  i64 zero_blind;
  i64 zero_nans;
  double q_scale;
  double k_scale;
  double scale;
  double divisor;
  double softcap;
};

struct Span {
  int first, end;
};

struct Row {
  bool exists;
  int head, query;
};

struct Task {
  i64 batch;
  int kv_head, part, first_row;
  // Where the batch's keys end, and the position of its first query among them.
  int end, first_position;

  DEVICE Task(const Args& a, i64 block, int tile_rows) : batch(block) {
    const int tiles = (a.queries * a.group + tile_rows - 1) / tile_rows;
    part = take_digit(batch, a.parts);
    // Late queries see the most keys, so they start first.
    first_row = (tiles - 1 - take_digit(batch, tiles)) * tile_rows;
    kv_head = take_digit(batch, a.kv_heads);
    end = a.last_keys ? Max()(Min()(a.last_keys[batch] + 1ll, a.keys), 0ll) : a.keys;
    first_position = a.first_position < 0 ? end - a.queries : a.first_position;
  }

  // A row beyond the last is given the last one's place, so that it may be read.
  DEVICE Row row(const Args& a, int in_tile) const {
    const int group = a.group, last = int(a.queries) * group - 1;
    const int at = Min()(first_row + in_tile, last);
    return {first_row + in_tile <= last, kv_head * group + at % group, at / group};
  }

  // The keys that a query sees. A negative `left` or `right` sets no bound.
  DEVICE Span visible(const Args& a, Row row) const {
    i64 position = first_position + row.query;
    if (a.last_keys) position = Min()(position, end - 1ll);  // Padding sees what the last token does.
    return {int(a.left < 0 ? 0 : Max()(position - a.left, 0ll)),
            int(a.right < 0 ? end : Min()(position + a.right + 1, i64(end)))};
  }

  // This block's share, in whole tiles of keys, of what any of its rows sees.
  DEVICE Span keys(const Args& a, int tile_rows, int tile_keys) const {
    const int first = visible(a, row(a, 0)).first, stop = visible(a, row(a, tile_rows - 1)).end;
    const int tiles = (Max()(stop - first, 0) + tile_keys - 1) / tile_keys, parts = a.parts;
    const int share = (tiles + parts - 1) / parts * tile_keys;
    return {first + part * share, Min()(first + (part + 1) * share, stop)};
  }

  DEVICE i64 offset(const i64* strides, Row row) const {
    return batch * strides[0] + row.head * strides[1] + row.query * strides[2];
  }

  DEVICE i64 kv_offset(const i64* strides) const { return batch * strides[0] + kv_head * strides[1]; }

  // A head's sink takes a share of the softmax as one more key would, and has no value.
  DEVICE bool has_sink(const Args& a) const { return a.sinks && part == 0; }

  // A part's row is its weighted mean of V, then the greatest score and the sum of the weights.
  DEVICE float* partial(const Args& a, Row row) const {
    const i64 at = (batch * a.queries + row.query) * a.kv_heads * a.group + row.head;
    return a.partial + (at * a.parts + part) * (a.value_size + 2);
  }

  DEVICE void write(const Args& a, Row row, int column, float mean, float peak, float total) const {
    if (!row.exists || column >= a.value_size) return;
    if (a.partial) {
      float* target = partial(a, row);
      target[column] = mean;
      if (column == 0) target[a.value_size] = peak, target[a.value_size + 1] = total;
      return;
    }
    const bool is_number = total > 0 || a.zero_nans || (a.zero_blind && total == 0);
    a.out[offset(a.out_strides, row) + column * a.out_strides[3]] =
        narrow<T>(is_number ? mean : not_a_number());
  }
};

// While every key so far is hidden, subtracting the peak would give NaN.
DEVICE float shift_for(float peak) { return peak == -infinity() ? 0.0f : peak; }
