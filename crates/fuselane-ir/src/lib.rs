//! The kernel language of fuselane.
//!
//! A [`Kernel`] is the program of one worker: a CPU thread, or one thread of a GPU launch. Its values have
//! one lane (*uniform*) or many. A CPU back end spreads the lanes over vector registers, a GPU back end over
//! the thread's own registers. Every operation has exactly one result for given operands, so all back ends
//! give the same bits; only the sign and payload of a NaN are free.
//!
//! ```
//! use fuselane_ir::{Access, Builder, Cell, Interpreter, Scalar, Type, verify};
//!
//! let builder = Builder::new();
//! let data = builder.argument(0, Type::uniform(Scalar::I64));
//! let four = Access::consecutive(Cell::F32, data, data.like(0));
//! let x = builder.load(four, 4);
//! builder.store(four, x * x + 1.0);
//! let kernel = builder.finish("square_plus_one", 1);
//! verify(&kernel).unwrap();
//!
//! let mut values = [1.0_f32, 2.0, 3.0, 4.0];
//! // SAFETY: the kernel touches the four elements of `values` and nothing else.
//! unsafe { Interpreter::new(kernel).run(&[values.as_mut_ptr() as u64], 1) };
//! assert_eq!(values, [2.0, 5.0, 10.0, 17.0]);
//! ```

mod builder;
mod evaluate;
mod expand;
mod interpreter;
mod kernel;
mod lanewise;
mod passes;
mod print;
mod rolling;
mod types;
mod val;
mod verify;

pub use builder::Builder;
pub use expand::Features;
pub use interpreter::Interpreter;
pub use kernel::{
    Access, Binary, Carried, Compare, Field, Kernel, Line, Op, Pattern, Region, Space, Statement, Unary, Value,
};
pub use passes::legalize;
pub use types::{Cell, Half, Scalar, Type};
pub use val::{Operand, Val};
pub use verify::{VerifyError, verify};
