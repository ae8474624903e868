//! One-off maps over slices. The closure is recorded on every call, so it may capture values that change.

use crate::arrays::sealed::{Allocate, Read, Write};
use crate::call::{Call, Callee, Nothing};
use crate::tape::Tape;
use crate::{Element, Error, Expr, Result, Results};

#[inline]
pub(crate) fn run<const N: usize, O: Allocate, R: Results>(
    lengths: &[usize],
    function: impl FnOnce([Expr; N]) -> R,
    arguments: impl Read,
    targets: impl Write,
    is_in_place: bool,
) -> Result<O> {
    if let Some(&other) = lengths.iter().find(|&&length| length != lengths[0]) {
        return Err(Error::Lengths(lengths[0], other));
    }
    let tape = Tape::record(function);
    let outputs =
        Call { callee: Callee { tape: &tape, serial: None, cpu: None }, arguments, targets, is_in_place }.run();
    tape.recycle();
    outputs
}

macro_rules! family {
    ($(#[$example:meta])* $map:ident $into:ident $in_place:ident: $first:ident $(, $rest:ident $Expr:ident)*) => {
        /// Applies `function` to the elements of slices of one length, and returns the results.
        $(#[$example])*
        pub fn $map<U: Element>(
            $first: &[impl Element],
            $($rest: &[impl Element],)*
            function: impl FnOnce(Expr $(, $Expr)*) -> Expr,
        ) -> Result<Vec<U>> {
            let function = |[$first $(, $rest)*]: [Expr; _]| function($first $(, $rest)*);
            run(&[$first.len() $(, $rest.len())*], function, ($first, $($rest,)*), Nothing, false)
        }

        #[doc = concat!("As [`", stringify!($map), "`], but writes the results into `out`.")]
        pub fn $into(
            $first: &[impl Element],
            $($rest: &[impl Element],)*
            out: &mut [impl Element],
            function: impl FnOnce(Expr $(, $Expr)*) -> Expr,
        ) -> Result<()> {
            let function = |[$first $(, $rest)*]: [Expr; _]| function($first $(, $rest)*);
            run(&[$first.len(), $($rest.len(),)* out.len()], function, ($first, $($rest,)*), out, false).map(|Nothing| ())
        }

        #[doc = concat!("As [`", stringify!($map), "`], but writes the results over the first slice.")]
        pub fn $in_place(
            $first: &mut [impl Element],
            $($rest: &[impl Element],)*
            function: impl FnOnce(Expr $(, $Expr)*) -> Expr,
        ) -> Result<()> {
            let function = |[$first $(, $rest)*]: [Expr; _]| function($first $(, $rest)*);
            run(&[$first.len() $(, $rest.len())*], function, ($($rest,)*), $first, true).map(|Nothing| ())
        }
    };
}

family! {
    ///
    /// ```
    /// let limit = 2.5;
    /// let capped: Vec<f32> = fuselane::map(&[1.0_f32, -2.0], |x| x.square().minimum(limit))?;
    /// assert_eq!(capped, [1.0, 2.5]);
    /// # Ok::<(), fuselane::Error>(())
    /// ```
    map map_into map_in_place: a
}
family! {
    ///
    /// ```
    /// let is_larger: Vec<bool> = fuselane::map2(&[1, 5], &[2.0, 4.0], |a, b| a.gt(b))?;
    /// assert_eq!(is_larger, [false, true]);
    /// # Ok::<(), fuselane::Error>(())
    /// ```
    map2 map2_into map2_in_place: a, b Expr
}
family!(map3 map3_into map3_in_place: a, b Expr, c Expr);
family!(map4 map4_into map4_in_place: a, b Expr, c Expr, d Expr);
