//! Shared state that the interpreter lock protects.

use std::ops::Deref;

/// Lets Python objects and statics hold an `Rc` or a `RefCell`. An atomic operation costs as much as tracing does for a
/// whole operand, and a warm call would make a dozen.
#[derive(Clone, Default)]
pub struct UnderGil<T>(pub T);

// SAFETY: the module declares that it needs the interpreter lock, and all of this crate runs under it but for the
// closures given to `detach`, which reach only the engine's own types.
unsafe impl<T> Send for UnderGil<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for UnderGil<T> {}

impl<T> Deref for UnderGil<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}
