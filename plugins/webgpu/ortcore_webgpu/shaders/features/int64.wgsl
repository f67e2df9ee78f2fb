// `Long` on a device with integers of 64 bits.

alias Long = u64;

fn long_of(lower: u32, upper: u32) -> Long { return u64(lower) | (u64(upper) << 32u); }
fn low_word(x: Long) -> u32 { return u32(x); }
fn high_word(x: Long) -> u32 { return u32(x >> 32u); }

fn add_long(x: Long, y: Long) -> Long { return x + y; }
fn subtract_long(x: Long, y: Long) -> Long { return x - y; }
fn multiply_long(x: Long, y: Long) -> Long { return x * y; }
fn divided(x: Long, y: Long) -> Division { return Division(x / y, x % y); }
