//! Optimizers. Each is a short [`Method`], around which [`Update`] puts what they all offer.

mod rules;
mod update;

pub use rules::Method;
pub use update::{Draft, Outline, Purpose, SUMS, Update};
