//! The threads that CPU kernels run on, and their floating-point mode.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuilder};

/// 0 leaves the choice to the executor.
static THREADS: AtomicUsize = AtomicUsize::new(0);
/// A thread's part of a long job is cut into at most this many pieces, of at least this many nanoseconds.
const MOST_PIECES: usize = 16;
const LEAST_PIECE_NANOS: f64 = 10e3;

/// Sets how many threads CPU kernels may use. The default is the number of cores that the process is allowed.
pub fn set_num_threads(threads: NonZeroUsize) {
    THREADS.store(threads.get(), Ordering::Relaxed);
}

/// A source of threads. A host with a pool of its own supplies one, so that two pools do not fight for the cores.
pub trait Executor {
    /// How many threads to use when [`set_num_threads`] has not been called.
    fn default_threads(&self) -> usize;

    /// The nanoseconds of work that make one more thread worth its start.
    fn grain(&self) -> f64;

    /// Calls `task` once with each number below `count`, in parallel if it can, and returns when all are done.
    fn run(&self, count: usize, task: &(dyn Fn(usize) + Sync));

    /// How many threads long jobs use.
    fn threads(&self) -> usize {
        NonZeroUsize::new(THREADS.load(Ordering::Relaxed)).map_or_else(|| self.default_threads(), usize::from)
    }
}

/// fuselane's own threads.
pub struct Pool;

impl Pool {
    /// A pool of at least `size` helpers. A child of `fork` has none of its parent's threads, so it starts its own.
    fn helpers(size: usize) -> Option<&'static ThreadPool> {
        static CURRENT: Mutex<Option<(u32, &'static ThreadPool)>> = Mutex::new(None);
        let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
        let process = std::process::id();
        if !current.is_some_and(|(owner, pool)| owner == process && pool.current_num_threads() >= size) {
            let builder = ThreadPoolBuilder::new().num_threads(size.max(Self.threads() - 1));
            let pool = builder.thread_name(|number| format!("fuselane-{number}")).build().ok()?;
            // Never dropped: a call may still be using the old pool, and a child must not touch its parent's.
            *current = Some((process, Box::leak(Box::new(pool))));
        }
        current.map(|(_, pool)| pool)
    }
}

impl Executor for Pool {
    fn default_threads(&self) -> usize {
        static CORES: OnceLock<usize> = OnceLock::new();
        *CORES.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from))
    }

    fn grain(&self) -> f64 {
        20e3
    }

    fn run(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        const SPINS: usize = 2000;
        let Some(helpers) = Self::helpers(count - 1) else { return (0..count).for_each(task) };
        let finished = &AtomicUsize::new(1);
        helpers.in_place_scope(|scope| {
            for number in 1..count {
                scope.spawn(move |_| {
                    task(number);
                    finished.fetch_add(1, Ordering::Relaxed);
                });
            }
            task(0);
            // The helpers are about to finish, and falling asleep would take longer.
            (0..SPINS).take_while(|_| finished.load(Ordering::Relaxed) < count).for_each(|_| std::hint::spin_loop());
        });
    }
}

/// How many threads pay for a job of about `nanos`.
#[inline]
pub fn threads_for(executor: &dyn Executor, nanos: f64) -> usize {
    let most = (nanos / executor.grain()) as usize;
    if most > 1 { most.min(executor.threads()) } else { 1 }
}

/// Runs `work` on ranges that together cover `0..tiles`, whose total cost is about `nanos`.
pub fn share(executor: &dyn Executor, tiles: usize, nanos: f64, work: &(dyn Fn(Range<usize>) + Sync)) {
    let threads = threads_for(executor, nanos).min(tiles);
    if threads <= 1 {
        return with_ieee_arithmetic(|| work(0..tiles));
    }
    let pieces = ((nanos / LEAST_PIECE_NANOS) as usize / threads).clamp(1, MOST_PIECES.min(tiles / threads));
    let run = |piece: usize| work(piece * tiles / (threads * pieces)..(piece + 1) * tiles / (threads * pieces));
    if pieces == 1 {
        return executor.run(threads, &|thread| with_ieee_arithmetic(|| run(thread)));
    }
    // A thread keeps to its own part, whose data its cache may hold and whose fresh pages no other thread is clearing.
    // Then it helps the others, from their far ends.
    let is_taken: Vec<AtomicBool> = (0..threads * pieces).map(|_| AtomicBool::new(false)).collect();
    let take = |&piece: &usize| !is_taken[piece].swap(true, Ordering::Relaxed);
    let part = |thread: usize| thread % threads * pieces..(thread % threads + 1) * pieces;
    executor.run(threads, &|thread| {
        with_ieee_arithmetic(|| {
            part(thread).take_while(take).for_each(run);
            (thread + 1..thread + threads).for_each(|other| part(other).rev().take_while(take).for_each(run));
        });
    });
}

/// Runs `work` with subnormals kept and rounding to nearest, whatever another library has set on this thread.
#[inline]
pub fn with_ieee_arithmetic<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::asm;
        const DEFAULT: u32 = 0x1f80;
        const STATUS_FLAGS: u32 = 0x3f;
        let mut found = 0_u32;
        // SAFETY: it writes four bytes to a local.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut found, options(nostack, preserves_flags)) };
        if found & !STATUS_FLAGS != DEFAULT {
            // SAFETY: both modes are valid: the default, and the one that the thread had.
            let set = |mode: &u32| unsafe { asm!("ldmxcsr [{}]", in(reg) mode, options(nostack)) };
            set(&DEFAULT);
            let result = std::hint::black_box(work)();
            set(&found);
            return result;
        }
    }
    work()
}
