//! Facts about memory that launches act on.

use std::ops::Range;

/// Whether two byte ranges, each counted from its own address, share a byte.
#[inline]
pub fn overlaps(one: (usize, &Range<isize>), other: (usize, &Range<isize>)) -> bool {
    let [one, other] = [one, other].map(|(address, span)| {
        address.wrapping_add_signed(span.start)..address.wrapping_add_signed(span.end)
    });
    one.start.max(other.start) < one.end.min(other.end)
}

const HUGE_PAGE: usize = 2 << 20;
/// From this size up, a range holds at least one whole huge page.
pub const WORTH_HUGE_PAGES: usize = 2 * HUGE_PAGE;

/// Asks for huge pages under a fresh output: its first touch in small pages costs more than most kernels.
pub fn advise_huge_pages(address: usize, bytes: usize) {
    let (start, end) = (address.next_multiple_of(HUGE_PAGE), (address + bytes) / HUGE_PAGE * HUGE_PAGE);
    if start < end {
        #[cfg(target_os = "linux")]
        // SAFETY: the advice changes no contents, and the pages lie within the output. A refusal costs only speed.
        unsafe {
            libc::madvise(start as *mut libc::c_void, end - start, libc::MADV_HUGEPAGE);
        }
    }
}
