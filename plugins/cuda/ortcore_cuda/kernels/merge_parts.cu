// Joins what attention found in each part of the keys. See attention.cuh. One thread per output.

struct Args {
  T* out;
  const float* partial;
  i64 items;
  i64 parts;
  i64 value_size;
  i64 zero_blind;
  i64 zero_nans;
};

KERNEL(merge_parts, 256) {
  const int parts = a.parts, size = a.value_size, pitch = size + 2;
  FOR_EACH_ITEM(item, a.items) {
    i64 row = item;
    const int column = take_digit(row, size);
    const float* first = a.partial + row * parts * pitch;
    float peak = -infinity(), total = 0, mean = 0;
#pragma unroll 8
    for (int part = 0; part < parts; ++part) peak = Max()(peak, first[part * pitch + size]);
    const auto weight = [&](int part) {
      const float* statistics = first + part * pitch + size;
      return statistics[1] * exp(statistics[0] - (peak == -infinity() ? 0.0f : peak));
    };
#pragma unroll 8
    for (int part = 0; part < parts; ++part) total += weight(part);
    const float inverse = 1 / total;
#pragma unroll 8
    for (int part = 0; part < parts; ++part)
      mean += (total > 0 ? weight(part) * inverse : 0.0f) * first[part * pitch + column];
    const bool is_number = total > 0 || a.zero_nans || (a.zero_blind && total == 0);
    a.out[item] = narrow<T>(is_number ? mean : not_a_number());
  }
}
