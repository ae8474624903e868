//! The native half of the Python package: the tracing proxy, and the whole path of a warm call.
//!
//! A call goes through [`fused`]. If its [`scope`] still holds and its [`signature`] is known, a [`replay`] runs the
//! kernels. Otherwise the user's function runs on [`traced`] proxies, whose operations [`dispatch`] adds to a
//! [`trace`].

mod autograd;
mod breaks;
mod derivative;
mod dispatch;
mod errors;
mod fused;
mod gil;
mod host;
mod indexing;
mod operand;
mod optim;
mod primitives;
mod queue;
mod record;
mod reductions;
mod replay;
mod scope;
mod seed;
mod settings;
mod shortcut;
mod signature;
mod spelling;
mod step;
mod trace;
mod traced;
mod tree;
mod views;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::autograd::{backward, forward};
    #[pymodule_export]
    use crate::dispatch::call;
    #[pymodule_export]
    use crate::fused::{Fused, rehearse, show_method};
    #[pymodule_export]
    use crate::indexing::{indexed, peek, proxy, repeated_dims};
    #[pymodule_export]
    use crate::optim::{Collector, Rule, Step, check_setting};
    #[pymodule_export]
    use crate::primitives::{
        arange, bitcast, cast, consult, describe, dropout, effect, full, full_like, gradient, location, random,
        rearrange, sum_to, use_seed,
    };
    #[pymodule_export]
    use crate::queue::for_each;
    #[pymodule_export]
    use crate::reductions::{aggregate, reduce_by, stand_in};
    #[pymodule_export]
    use crate::settings::{backends, forked, set_num_threads, stats, synchronize, use_backend, warm_up};
    #[pymodule_export]
    use crate::spelling::{Spelling, assign};
    #[pymodule_export]
    use crate::traced::{Traced, real};
    #[pymodule_export]
    use crate::views::{expand, index, is_contiguous, permute, reinterpret, reshape};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
