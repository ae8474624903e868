//! The update rules. Those that PyTorch has follow its formulas, and name their state as it does.

use crate::term::Term;
use crate::{Error, Op};

/// A rule, with the choices that change its formula.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Method {
    Adagrad,
    Adam { amsgrad: bool, decoupled: bool },
    Sgd { momentum: bool, nesterov: bool },
    RmsProp { momentum: bool, centered: bool },
    Adadelta,
    Adamax,
    NAdam { decoupled: bool },
    RAdam { decoupled: bool },
    Lion,
    Lamb,
}

/// What a rule works on. It changes the parameter, the states and the counters after `step`.
pub(super) struct Values<'a, 'g> {
    pub param: Term<'g>,
    pub grad: Term<'g>,
    pub states: Vec<Term<'g>>,
    /// In their own types. `step` counts this step too.
    pub counters: Vec<Term<'g>>,
    /// As float64, so that what follows from them alone is computed in that.
    pub settings: Vec<Term<'g>>,
    /// The sum over the whole parameter, as float64.
    pub total: &'a dyn Fn(Term<'g>) -> Term<'g>,
}

impl Method {
    /// The names of its numbers.
    pub fn settings(self) -> &'static [&'static str] {
        match self {
            Self::Adagrad => &["lr", "weight_decay", "eps", "lr_decay"],
            Self::Sgd { .. } => &["lr", "weight_decay", "momentum", "dampening"],
            Self::RmsProp { .. } => &["lr", "weight_decay", "eps", "alpha", "momentum"],
            Self::Adadelta => &["lr", "weight_decay", "eps", "rho"],
            Self::Lion => &["lr", "weight_decay", "beta1", "beta2"],
            Self::NAdam { .. } => &["lr", "weight_decay", "eps", "beta1", "beta2", "momentum_decay"],
            _ => &["lr", "weight_decay", "eps", "beta1", "beta2"],
        }
    }

    /// The names of its arrays in the parameter's shape.
    pub fn states(self) -> Vec<&'static str> {
        let named: &[(&str, bool)] = match self {
            Self::Adagrad => &[("sum", true)],
            Self::Sgd { momentum, .. } => &[("momentum_buffer", momentum)],
            Self::RmsProp { momentum, centered } => {
                &[("square_avg", true), ("momentum_buffer", momentum), ("grad_avg", centered)]
            }
            Self::Adadelta => &[("square_avg", true), ("acc_delta", true)],
            Self::Adamax => &[("exp_avg", true), ("exp_inf", true)],
            Self::Lion => &[("exp_avg", true)],
            _ => &[
                ("exp_avg", true),
                ("exp_avg_sq", true),
                ("max_exp_avg_sq", matches!(self, Self::Adam { amsgrad: true, .. })),
            ],
        };
        named.iter().filter(|&&(_, is_used)| is_used).map(|&(name, _)| name).collect()
    }

    /// The names of its single numbers for each parameter, and what they start from. SGD can do without `step` unless
    /// it has dampening.
    pub fn counters(self) -> &'static [(&'static str, f64)] {
        if let Self::NAdam { .. } = self { &[("step", 0.0), ("mu_product", 1.0)] } else { &[("step", 0.0)] }
    }

    /// Whether it leaves an element with a zero gradient as it is, if there is no weight decay.
    pub fn suits_sparse_gradients(self) -> bool {
        matches!(self, Self::Adagrad | Self::Sgd { momentum: false, .. })
    }

    /// Refuses a value that a setting cannot have.
    pub fn check(name: &str, value: f64) -> Result<(), Error> {
        let (is_valid, range) = match name {
            "beta1" | "beta2" => ((0.0..1.0).contains(&value), "at least 0 and below 1"),
            "rho" => ((0.0..=1.0).contains(&value), "from 0 to 1"),
            "dampening" => (value.is_finite(), "finite"),
            "max_grad_norm" => (value > 0.0, "above 0"),
            _ => (value >= 0.0 && value.is_finite(), "finite and at least 0"),
        };
        if is_valid { Ok(()) } else { Err(Error::Setting { name: name.to_owned(), value, range }) }
    }

    pub(super) fn apply<'g>(self, values: &mut Values<'_, 'g>) {
        let Values { param, grad, states, counters, settings, total } = values;
        let dtype = param.dtype();
        let setting = |name| settings[self.settings().iter().position(|&own| own == name).expect("the rule has it")];
        let (narrow, wide) = (|x: Term<'g>| x.cast(dtype), |x: Term<'g>| x.cast(settings[0].dtype()));
        let (lr, decay, eps) = (setting("lr"), setting("weight_decay"), || narrow(setting("eps")));
        let step = wide(counters.first().copied().unwrap_or_else(|| lr.like(2.0)));
        let scaled_add = |x: Term<'g>, factor: Term<'g>, addend| x.apply(Op::Fma, [narrow(factor), addend]);
        let average = |old: Term<'g>, new: Term<'g>, name| scaled_add(new - old, 1.0 - setting(name), old);
        let mean_square = |old: Term<'g>, new: Term<'g>, name| {
            scaled_add(new * new, 1.0 - setting(name), old * narrow(setting(name)))
        };
        let correction = |name| 1.0 - setting(name).with(Op::Pow, step);
        let root = |x: Term<'g>| x.then(Op::Sqrt);
        let corrected_root = |square| scaled_add(root(square), correction("beta2").then(Op::Rsqrt), eps());
        let (mut p, mut g) = (*param, *grad);
        match self {
            Self::Adam { decoupled: true, .. }
            | Self::NAdam { decoupled: true }
            | Self::RAdam { decoupled: true }
            | Self::Lion => {
                p = p * narrow(1.0 - lr * decay);
            }
            Self::Lamb => {}
            // Without decay, an infinite parameter must not spoil its gradient.
            _ => g = narrow(decay).with(Op::Eq, 0.0).select(g, scaled_add(p, decay, g)),
        }
        if matches!(self, Self::Adam { .. } | Self::NAdam { .. } | Self::RAdam { .. } | Self::Lamb) {
            (states[0], states[1]) = (average(states[0], g, "beta1"), mean_square(states[1], g, "beta2"));
        }
        let (direction, rate) = match self {
            Self::Adagrad => {
                states[0] = g.apply(Op::Fma, [g, states[0]]);
                (g / (root(states[0]) + eps()), lr / (1.0 + (step - 1.0) * setting("lr_decay")))
            }
            Self::Adam { amsgrad, .. } => {
                if amsgrad {
                    states[2] = states[2].with(Op::Maximum, states[1]);
                }
                (states[0] / corrected_root(states[1 + usize::from(amsgrad)]), lr / correction("beta1"))
            }
            Self::Sgd { momentum: false, .. } => (g, lr),
            Self::Sgd { nesterov, .. } => {
                let share = step.with(Op::Eq, 1.0).select(lr.like(1.0), 1.0 - setting("dampening"));
                states[0] = scaled_add(g, share, states[0] * narrow(setting("momentum")));
                (if nesterov { scaled_add(states[0], setting("momentum"), g) } else { states[0] }, lr)
            }
            Self::RmsProp { momentum, centered } => {
                states[0] = mean_square(states[0], g, "alpha");
                let (mut variance, last) = (states[0], states.len() - 1);
                if centered {
                    states[last] = average(states[last], g, "alpha");
                    variance = (-states[last]).apply(Op::Fma, [states[last], variance]);
                }
                let direction = g / (root(variance) + eps());
                if momentum {
                    states[1] = scaled_add(states[1], setting("momentum"), direction);
                }
                (if momentum { states[1] } else { direction }, lr)
            }
            Self::Adadelta => {
                states[0] = mean_square(states[0], g, "rho");
                let delta = root((states[1] + eps()) / (states[0] + eps())) * g;
                states[1] = mean_square(states[1], delta, "rho");
                (delta, lr)
            }
            Self::Adamax => {
                states[0] = average(states[0], g, "beta1");
                states[1] = (states[1] * narrow(setting("beta2"))).with(Op::Maximum, g.then(Op::Abs) + eps());
                (states[0] / states[1], lr / correction("beta1"))
            }
            Self::NAdam { .. } => {
                let momentum = |step: Term<'g>| {
                    setting("beta1") * (1.0 - 0.5 * lr.like(0.96).with(Op::Pow, step * setting("momentum_decay")))
                };
                let (now, next) = (momentum(step), momentum(step + 1.0));
                counters[1] = counters[1] * now.cast(counters[1].dtype());
                let product = wide(counters[1]);
                let ahead =
                    scaled_add(g, (1.0 - now) / (1.0 - product), states[0] * narrow(next / (1.0 - product * next)));
                (ahead / corrected_root(states[1]), lr)
            }
            Self::RAdam { .. } => {
                let (longest, bias) = (2.0 / (1.0 - setting("beta2")) - 1.0, correction("beta2"));
                let length = longest - 2.0 * step * setting("beta2").with(Op::Pow, step) / bias;
                let spread = |length: Term<'g>| (length - 4.0) * (length - 2.0) / length;
                let is_known = length.with(Op::Gt, 5.0);
                let rectifier = is_known.select(root(spread(length) / spread(longest) * bias), 1.0);
                (
                    is_known.select(states[0] / (root(states[1]) + eps()), states[0]),
                    lr * rectifier / correction("beta1"),
                )
            }
            Self::Lion => {
                let direction = average(states[0], g, "beta1").then(Op::Sign);
                states[0] = average(states[0], g, "beta2");
                (direction, lr)
            }
            Self::Lamb => {
                let direction =
                    scaled_add(p, decay, states[0] * narrow(1.0 / correction("beta1")) / corrected_root(states[1]));
                let [size, length] = [p, direction].map(|x| root(narrow(total(x * x))));
                (direction * (size.with(Op::Gt, 0.0) & length.with(Op::Gt, 0.0)).select(size / length, 1.0), lr)
            }
        };
        *param = scaled_add(direction, -rate, p);
    }
}
