//! One-off reductions of slices. As for the maps, the closures are recorded on every call.

use crate::call::Nothing;
use crate::maps::run;
use crate::{Element, Expr, Result};

/// Combines all elements. `combine` must be associative and commutative, and `identity` is the result for none.
/// Without one, an empty slice is an error.
///
/// ```
/// assert_eq!(fuselane::reduce(&[3, 5, 6], Some(0), |a, b| a ^ b)?, 0);
/// assert_eq!(fuselane::reduce(&[1.5, -2.0], None, |a, b| a.minimum(b))?, -2.0);
/// # Ok::<(), fuselane::Error>(())
/// ```
pub fn reduce<T: Element>(a: &[T], identity: Option<T>, combine: impl FnOnce(Expr, Expr) -> Expr) -> Result<T> {
    map_reduce(a, identity, |a| a, combine)
}

/// As [`reduce`], with two combiners in one pass.
///
/// ```
/// let (low, high) = fuselane::reduce2(&[4, -1, 9], None, |a, b| a.minimum(b), |a, b| a.maximum(b))?;
/// assert_eq!((low, high), (-1, 9));
/// # Ok::<(), fuselane::Error>(())
/// ```
pub fn reduce2<T: Element>(
    a: &[T],
    identity: Option<(T, T)>,
    first: impl FnOnce(Expr, Expr) -> Expr,
    second: impl FnOnce(Expr, Expr) -> Expr,
) -> Result<(T, T)> {
    if let Some(identity) = identity.filter(|_| a.is_empty()) {
        return Ok(identity);
    }
    let function =
        |[a]: [Expr; 1]| Expr::reduce_together([a, a], .., None, |a, b| [first(a[0], b[0]), second(a[1], b[1])]);
    let (first, second) = run(&[], function, a, Nothing, false).map(|pair: (Vec<T>, Vec<T>)| pair)?;
    Ok((first[0], second[0]))
}

macro_rules! family {
    ($(#[$example:meta])* $name:ident: $first:ident $(, $rest:ident $Expr:ident)*) => {
        /// As [`reduce`], for what `map` makes of the elements of slices of one length. They are combined as `U`.
        $(#[$example])*
        pub fn $name<U: Element>(
            $first: &[impl Element],
            $($rest: &[impl Element],)*
            identity: Option<U>,
            map: impl FnOnce(Expr $(, $Expr)*) -> Expr,
            combine: impl FnOnce(Expr, Expr) -> Expr,
        ) -> Result<U> {
            if let Some(identity) = identity.filter(|_| $first.is_empty() $(&& $rest.is_empty())*) {
                return Ok(identity);
            }
            let function = |[$first $(, $rest)*]: [Expr; _]| {
                map($first $(, $rest)*).cast::<U>().reduce(.., None, combine)
            };
            run(&[$first.len() $(, $rest.len())*], function, ($first, $($rest,)*), Nothing, false).map(|one: Vec<U>| one[0])
        }
    };
}

family!(map_reduce: a);
family! {
    ///
    /// ```
    /// let dot = fuselane::map2_reduce(&[1.0, 2.0], &[3.0, 4.0], Some(0.0), |a, b| a * b, |a, b| a + b)?;
    /// assert_eq!(dot, 11.0);
    /// # Ok::<(), fuselane::Error>(())
    /// ```
    map2_reduce: a, b Expr
}
family!(map3_reduce: a, b Expr, c Expr);
