//! The native half of `fuselane.optim`: from parameter groups to batches of programs.

mod collect;
mod rule;
mod run;

pub use collect::Collector;
pub use rule::{Rule, check_setting};
pub use run::Step;
