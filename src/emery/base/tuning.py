"""Every constant that was chosen for speed, with its reason.

Other values would change how fast a model runs, and at most the rounding of its results. Limits on
input and bounds on load time are not tuning, and stand beside the code that enforces them. Passes,
backends and the thread pool all read this module, which is why it is in the lowest layer.
"""

# Passes

# With more nodes, a fused kernel spills registers and compiles slowly.
MAX_FUSED_NODES = 24
# With fewer weights, keeping them narrow saves less memory traffic than widening them costs.
MIN_NARROW_WEIGHTS = 2**14
# A GEMM with a smaller K or N does not repay converting its input to bf16 or int8.
MIN_LOW_PRECISION_K, MIN_LOW_PRECISION_N = 32, 16
# A 1×1 convolution with fewer weights does too little per pixel to pay for a per-pixel scale.
MIN_WEIGHTS_FOR_PER_PIXEL_SCALE = 2**14
# Each head of each layer recomputes an inlined attention mask, so it must be cheap.
MAX_INLINED_MASK_NODES = 10
# Streams get short chunks, so their kernels are chosen for this many frames.
TYPICAL_STREAM_FRAMES = 8

# Thread pool

# A smaller task costs more to claim than it gains in load balance.
MIN_TASK_CYCLES = 3000
# Below this, moving a step's data between distant cores costs more than the other threads save.
MIN_PARALLEL_CYCLES = 14_000
# Enough for work stealing to even out a core that is slow or busy.
TASKS_PER_THREAD = 24
# A spinning thread yields now and then, in case the thread that it awaits needs its core.
SPINS_BETWEEN_YIELDS = 512
# Waking a sleeping worker is slow, so idle ones spin first: for this long in all, and each alone.
SPIN_BUDGET_NANOSECONDS, MAX_SPIN_NANOSECONDS = 3_000_000, 500_000

# Memory

# An arena is kept for the next call if it is this small, or within this factor of the last call's
# needs. Mapping pages again is slow, but one large call must not hold memory for ever.
ALWAYS_KEPT_BYTES, MAX_SPARE_FACTOR = 2**24, 4
# A KV cache starts with this many positions, so that a short prompt does not grow it repeatedly.
MIN_KV_CACHE_CAPACITY = 64
# A history buffer holds this many times what one call needs, so it is compacted only now and then.
HISTORY_CAPACITY_FACTOR = 4
# It is replaced by a smaller one once it exceeds this factor of a call's needs plus these frames.
MAX_HISTORY_CAPACITY_FACTOR, ALWAYS_KEPT_FRAMES = 16, 4096
