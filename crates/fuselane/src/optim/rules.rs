//! The settings of each optimizer.

use fuselane_graph::optimizer::Method;

/// An update rule with its settings, whose defaults are PyTorch's.
pub trait Rule {
    #[doc(hidden)]
    fn method(&self) -> Method;
    #[doc(hidden)]
    fn setting(&self, name: &str) -> f64;
}

macro_rules! rules {
    ($($(#[$doc:meta])* $rule:ident { $($name:ident = $default:expr),*; $($flag:ident),* } |$this:pat_param| $method:expr;)*) => {$(
        $(#[$doc])*
        #[allow(missing_docs)]
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct $rule {
            $(pub $name: f64,)*
            $(pub $flag: bool,)*
        }

        impl Default for $rule {
            fn default() -> Self {
                Self { $($name: $default,)* $($flag: false,)* }
            }
        }

        impl Rule for $rule {
            fn method(&self) -> Method {
                let $this = self;
                $method
            }

            fn setting(&self, name: &str) -> f64 {
                match name {
                    $(stringify!($name) => self.$name,)*
                    _ => 0.0,
                }
            }
        }
    )*};
}

rules! {
    /// Divides by the root of the sum of all squared gradients.
    Adagrad { lr = 1e-2, lr_decay = 0.0, weight_decay = 0.0, initial_accumulator_value = 0.0, eps = 1e-10; } |_| Method::Adagrad;
    /// Divides a running mean of the gradients by the root of that of their squares.
    Adam { lr = 1e-3, beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 0.0; amsgrad }
        |own| Method::Adam { amsgrad: own.amsgrad, decoupled: false };
    /// As [`Adam`], but the decay shrinks the parameter itself.
    AdamW { lr = 1e-3, beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 1e-2; amsgrad }
        |own| Method::Adam { amsgrad: own.amsgrad, decoupled: true };
    /// Gradient descent, with momentum unless that is 0.
    Sgd { lr = 1e-3, momentum = 0.0, dampening = 0.0, weight_decay = 0.0; nesterov }
        |own| Method::Sgd { momentum: own.momentum != 0.0, nesterov: own.nesterov };
    /// Divides by the root of a running mean of the squared gradients.
    RmsProp { lr = 1e-2, alpha = 0.99, eps = 1e-8, weight_decay = 0.0, momentum = 0.0; centered }
        |own| Method::RmsProp { momentum: own.momentum != 0.0, centered: own.centered };
    /// Scales by the ratio of running means of the squared steps and gradients.
    Adadelta { lr = 1.0, rho = 0.9, eps = 1e-6, weight_decay = 0.0; } |_| Method::Adadelta;
    /// As [`Adam`], with a running maximum in the place of the root.
    Adamax { lr = 2e-3, beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 0.0; } |_| Method::Adamax;
    /// As [`Adam`], with Nesterov momentum.
    NAdam { lr = 2e-3, beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 0.0, momentum_decay = 4e-3; decoupled_weight_decay }
        |own| Method::NAdam { decoupled: own.decoupled_weight_decay };
    /// As [`Adam`], but it trusts the squares only once it has seen enough.
    RAdam { lr = 1e-3, beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 0.0; decoupled_weight_decay }
        |own| Method::RAdam { decoupled: own.decoupled_weight_decay };
    /// Steps by the sign of a running mean.
    Lion { lr = 1e-4, beta1 = 0.9, beta2 = 0.99, weight_decay = 0.0; } |_| Method::Lion;
    /// Scales the direction of [`AdamW`] to the norm of its parameter.
    Lamb { lr = 1e-3, beta1 = 0.9, beta2 = 0.999, eps = 1e-6, weight_decay = 1e-2; } |_| Method::Lamb;
}
