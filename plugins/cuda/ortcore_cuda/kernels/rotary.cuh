// Rotary position embeddings. `Args` has the tables `cos` and `sin`, whose rows are `angle_pitch`
// apart, and `pairs` and `interleaved`: how many pairs of a head's elements turn, and whether those
// of a pair are neighbours.

// One element of a head, turned by the angles in a row of the tables.
DEVICE T rotated(const Args& a, const T* head, i64 step, int column, i64 row) {
  const int pairs = a.pairs;
  if (column >= 2 * pairs) return head[column * step];
  const bool is_second = a.interleaved ? column % 2 : column >= pairs;
  const int pair = a.interleaved ? column / 2 : column - is_second * pairs;
  const int partner = a.interleaved ? column ^ 1 : is_second ? pair : pair + pairs;
  const Wide<T> cos = widen(a.cos[row * a.angle_pitch + pair]);
  const Wide<T> sin = widen(a.sin[row * a.angle_pitch + pair]);
  const Wide<T> own = widen(head[column * step]), other = widen(head[partner * step]);
  return narrow<T>(cos * own + (is_second ? sin : -sin) * other);
}
