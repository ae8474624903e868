//! Facts about memory that launches act on.

use std::ops::Range;

use super::Executor;

/// Whether two byte ranges, each counted from its own address, share a byte.
#[inline]
pub fn overlaps(one: (usize, &Range<isize>), other: (usize, &Range<isize>)) -> bool {
    let [one, other] = [one, other]
        .map(|(address, span)| address.wrapping_add_signed(span.start)..address.wrapping_add_signed(span.end));
    one.start.max(other.start) < one.end.min(other.end)
}

const HUGE_PAGE: usize = 2 << 20;
/// From this size up, a range holds at least one whole huge page.
pub const WORTH_HUGE_PAGES: usize = 2 * HUGE_PAGE;

/// Makes the first touch of a fresh output cheap: in small pages it costs more than most kernels.
#[cfg(target_os = "linux")]
pub fn advise_huge_pages(address: usize, bytes: usize, executor: &dyn Executor) {
    use super::threads::share;
    const PAGE: usize = 4096;
    const BATCH: usize = 32 * PAGE;
    const BATCH_NANOS: f64 = 20e3;
    /// From this size up, glibc maps fresh pages for every allocation.
    const ALWAYS_FRESH: usize = 32 << 20;
    let whole = |page: usize| address.next_multiple_of(page)..(address + bytes) / page * page;
    let advise = |pages: Range<usize>, advice| {
        // SAFETY: no advice here changes any contents, and the pages lie within the output. A refusal costs only speed.
        unsafe { libc::madvise(pages.start as *mut libc::c_void, pages.len(), advice) };
    };
    let (huge, small) = (whole(HUGE_PAGE), whole(PAGE));
    advise(huge.clone(), libc::MADV_HUGEPAGE);
    if bytes >= ALWAYS_FRESH {
        // The ends must be small pages, which come faster in batches than fault by fault.
        let ends = [small.start..huge.start, huge.end..small.end];
        let batches =
            ends.iter().flat_map(|end| end.clone().step_by(BATCH).map(|start| start..end.end.min(start + BATCH)));
        let batches: Vec<_> = batches.collect();
        share(executor, batches.len(), batches.len() as f64 * BATCH_NANOS, &|numbers| {
            batches[numbers].iter().for_each(|batch| advise(batch.clone(), libc::MADV_POPULATE_WRITE));
        });
    }
}

#[cfg(not(target_os = "linux"))]
pub fn advise_huge_pages(_address: usize, _bytes: usize, _executor: &dyn Executor) {}

/// Asks for the cache line at any address.
#[inline(always)]
pub fn prefetch<T>(_address: *const T) {
    // SAFETY: a prefetch cannot fault, and every x86-64 processor has the instruction.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}
