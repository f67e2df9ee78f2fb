// The PTX instructions that CUDA C++ has no names for. Any other compiler must supply its own.
// The layouts of the fragments are those of the PTX ISA, under "Warp Level Matrix
// Multiply-Accumulate Instructions".

#ifdef __CUDACC_RTC__

#if WITH_BFLOAT16
#define MMA_TYPES ".f32.bf16.bf16.f32"
#else
#define MMA_TYPES ".f32.f16.f16.f32"
#endif

DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Four matrices of 8 by 8. Lanes 8i to 8i + 7 each give the address of a row of the i'th.
template <bool TRANSPOSED>
DEVICE void ldmatrix(unsigned (&r)[4], const void* row) {
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
}

template <class Element>
DEVICE void mma_m16n8k8(float (&c)[4], unsigned a0, unsigned a1, unsigned b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col" MMA_TYPES
               " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a0), "r"(a1), "r"(b));
}

#if __CUDA_ARCH__ >= 800
template <class Element>
DEVICE void mma_m16n8k16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col" MMA_TYPES
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Starts to fill 16 bytes of shared memory: `size` of them from `source`, and the rest with zeros.
DEVICE void cp_async(void* target, const void* source, int size) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(target)), "l"(__cvta_generic_to_global(source)), "r"(size)
               : "memory");
}

DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif

#endif

// Turing has neither the deeper product nor asynchronous copies.
#if __CUDA_ARCH__ < 800
DEVICE void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  mma_m16n8k8<T>(c, a[0], a[1], b0);
  mma_m16n8k8<T>(c, a[2], a[3], b1);
}
DEVICE void start_copy(T* target, const T* source, bool is_inside) {
  store(target, is_inside ? load<8>(source) : Pack<T, 8>{});
}
DEVICE void finish_copies() { __syncthreads(); }
#else
DEVICE void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  mma_m16n8k16<T>(c, a, b0, b1);
}
DEVICE void start_copy(T* target, const T* source, bool is_inside) {
  cp_async(target, source, is_inside ? 16 : 0);
}
DEVICE void finish_copies() {
  cp_async_wait_all();
  __syncthreads();
}
#endif
