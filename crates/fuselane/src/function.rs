//! Fused functions.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::call::{Call, Callee, Nothing};
use crate::tape::Tape;
use crate::{Arguments, Backend, Error, Expr, KernelReport, Outputs, Result, Results, Targets};

/// Records `function`, which runs once, here. Numbers that change from call to call are passed as arguments.
///
/// ```
/// let polar = fuselane::fuse(|[x, y]| ((x * x + y * y).sqrt(), y.lt(0)));
/// let (radius, is_below): (Vec<f64>, Vec<bool>) = polar.call((&[3.0, 0.0], &[4.0, -2.0]))?;
/// assert_eq!((radius, is_below), (vec![5.0, 2.0], vec![false, true]));
/// # Ok::<(), fuselane::Error>(())
/// ```
pub fn fuse<const N: usize, R: Results>(function: impl FnOnce([Expr; N]) -> R) -> Function {
    Function::new(Tape::record(function), None)
}

/// A recorded closure, made by [`fuse`]. It takes arrays of any types and shapes, and threads may share it.
#[derive(Debug)]
pub struct Function {
    tape: Tape,
    serial: u64,
    cpu: Option<Backend>,
}

impl Function {
    fn new(tape: Tape, cpu: Option<Backend>) -> Self {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1);
        Self { tape, serial: NEXT_SERIAL.fetch_add(1, Ordering::Relaxed), cpu }
    }

    /// The vector-Jacobian product: a function of the same arguments and then a gradient for each result, which gives
    /// the gradient of each float or complex array among the arguments. It is fused too, and recomputes what it needs.
    /// Complex gradients are conjugated as in PyTorch. The product of a product gives second derivatives.
    ///
    /// ```
    /// let scaled = fuselane::fuse(|[x, gain]| x.square() * gain);
    /// let (dx, dgain): (Vec<f64>, Vec<f64>) = scaled.vjp().call((&[1.0, 2.0], &[3.0], &[1.0, 10.0]))?;
    /// assert_eq!((dx, dgain), (vec![6.0, 120.0], vec![41.0]));
    /// # Ok::<(), fuselane::Error>(())
    /// ```
    pub fn vjp(&self) -> Self {
        let mut tape = self.tape.clone();
        tape.derivatives += 1;
        Self::new(tape, self.cpu)
    }

    /// Runs host arrays on `backend`, not on [`Backend::cpu`]. A GPU is chosen by the arrays instead.
    pub fn on(self, backend: Backend) -> Result<Self> {
        if let Backend::Cuda(_) = backend {
            return Err(Error::UnknownBackend(backend.to_string()));
        }
        backend.check()?;
        Ok(Self { cpu: Some(backend), ..self })
    }

    #[inline]
    fn with<A, T>(&self, arguments: A, targets: T, is_in_place: bool) -> Call<'_, A, T> {
        Call {
            callee: Callee { tape: &self.tape, serial: Some(self.serial), cpu: self.cpu },
            arguments,
            targets,
            is_in_place,
        }
    }

    /// Returns fresh results, whose element types must be those that the function gives.
    #[inline]
    pub fn call<O: Outputs>(&self, arguments: impl Arguments) -> Result<O> {
        self.with(arguments, Nothing, false).run()
    }

    /// Writes the results into `targets`, broadcast to their shapes.
    ///
    /// ```
    /// let mut y = [0; 3];
    /// fuselane::fuse(|[x, step]| x * step).call_into((&[1, 2, 3], 10), &mut y)?;
    /// assert_eq!(y, [10, 20, 30]);
    /// # Ok::<(), fuselane::Error>(())
    /// ```
    #[inline]
    pub fn call_into(&self, arguments: impl Arguments, targets: impl Targets) -> Result<()> {
        self.with(arguments, targets, false).run().map(|Nothing| ())
    }

    /// Updates `targets`: they are the first parameters, and take the results.
    ///
    /// ```
    /// let descend = fuselane::fuse(|[weight, gradient, rate]| weight - rate * gradient);
    /// let mut weights = vec![1.0_f32, 2.0];
    /// descend.call_in_place(&mut weights, (&[2.0_f32, -2.0], 0.25))?;
    /// assert_eq!(weights, [0.5, 2.5]);
    /// # Ok::<(), fuselane::Error>(())
    /// ```
    #[inline]
    pub fn call_in_place(&self, targets: impl Targets, arguments: impl Arguments) -> Result<()> {
        self.with(arguments, targets, true).run().map(|Nothing| ())
    }

    /// Describes the kernels for these arguments, without running them.
    pub fn explain(&self, arguments: impl Arguments) -> Result<Vec<KernelReport>> {
        self.with(arguments, Nothing, false).explain()
    }
}
