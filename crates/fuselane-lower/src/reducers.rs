//! How each reducer starts, and how it merges two tuples.

use fuselane_graph::{DType, Formula, Kind, Number, Op, Reducer};
use fuselane_ir::{Binary, Builder, Scalar, Type, Val};
use smallvec::SmallVec;

use crate::element::{Element, Stored, working_type};
use crate::evaluate::{Evaluation, Lanes};
use crate::math::exp_beside_one;
use crate::operations::apply;

pub type Tuple<'b> = SmallVec<Element<'b>, 2>;

/// Whether the order of combining changes the result, through rounding.
pub fn rounds(reducer: &Reducer, dtype: DType) -> bool {
    match reducer {
        Reducer::Fold(Op::Add) | Reducer::Exponentials | Reducer::Moments => dtype.is_inexact(),
        Reducer::Custom(formula) => formula.steps.iter().any(|(_, dtype)| dtype.is_inexact()),
        _ => false,
    }
}

/// A part of the tuple that changes nothing, with the lanes of `like`. The places in a row that `is_dense` start at 0.
pub fn identity<'b>(reducer: &Reducer, part: usize, dtype: DType, like: Val<'b>, is_dense: bool) -> Element<'b> {
    let extreme = |is_low: bool| match (dtype.kind(), is_low) {
        (Kind::Float, _) => Number::Float(if is_low { f64::NEG_INFINITY } else { f64::INFINITY }),
        (_, true) => Number::Int(dtype.limits().0 as i64),
        (_, false) => Number::UInt(dtype.limits().1 as u64),
    };
    let number = match (reducer, part) {
        (Reducer::Fold(Op::Maximum) | Reducer::Winner(Op::Maximum) | Reducer::Exponentials | Reducer::Peak, 0) => {
            extreme(true)
        }
        // It can win only where all values tie with the identity's, and then the first place is the right one.
        (Reducer::Winner(_), 1) if is_dense => Number::Int(0),
        (Reducer::Fold(Op::Minimum) | Reducer::Winner(_), _) => extreme(false),
        _ => Number::Int((*reducer == Reducer::Fold(Op::Mul)).into()),
    };
    if dtype == DType::Bool {
        return Element::new(dtype, like.number(0, Scalar::I32).ne(0));
    }
    let word = number.word(dtype.part()).expect("the type holds its own limits");
    let constant = |word| like.builder().constant_word(word, Type { scalar: working_type(dtype), lanes: like.lanes() });
    Element::from_parts(dtype, [word, 0].map(constant))
}

/// `scalar` gives the numbers that a user's combiner has captured.
pub fn merge<'b>(
    reducer: &Reducer,
    a: &Tuple<'b>,
    b: &Tuple<'b>,
    scalar: &dyn Fn(usize, Type) -> Val<'b>,
) -> Tuple<'b> {
    let (x, y) = (a[0], b[0]);
    match reducer {
        Reducer::Fold(op) => SmallVec::from([apply(*op, &[x, y], x.dtype)]),
        Reducer::Peak => SmallVec::from([Element::new(x.dtype, y.value.binary(Binary::Greater, x.value))]),
        Reducer::Winner(order) => {
            let wins = holds_up(*order, y, x) & (!holds_up(*order, x, y) | b[1].value.lt(a[1].value));
            SmallVec::from([Element::select(wins, y, x), Element::select(wins, b[1], a[1])])
        }
        Reducer::Exponentials => {
            let (x, y, dtype) = (x.value, y.value, x.dtype);
            // Equal infinities have no difference. A NaN goes on in the sum.
            let (factor, rises) = (exp_beside_one(x.eq(y).select(x.like(0.0), -(x - y).abs())), x.lt(y));
            let sum = rises.select(a[1].value, b[1].value).fma(factor, rises.select(b[1].value, a[1].value));
            SmallVec::from([Element::new(dtype, rises.select(y, x)), Element::new(dtype, sum)])
        }
        Reducer::Moments => merge_moments(a, b),
        Reducer::Custom(formula) => merge_by(formula, a, b, scalar),
    }
}

/// Whether `own` is at least as extreme. A NaN always is.
fn holds_up<'b>(order: Op, own: Element<'b>, other: Element<'b>) -> Val<'b> {
    let compared = apply(if order == Op::Maximum { Op::Ge } else { Op::Le }, &[own, other], DType::Bool).value;
    if own.dtype.kind() == Kind::Float { compared | own.value.is_nan() } else { compared }
}

/// As merging two winners, where the second lies later in a dense row and so loses a tie.
pub fn challenge<'b>(order: Op, earlier: &Tuple<'b>, later: &Tuple<'b>) -> Tuple<'b> {
    let stays = holds_up(order, earlier[0], later[0]);
    earlier.iter().zip(later).map(|(&old, &new)| Element::select(stays, old, new)).collect()
}

fn moments<'b>(tuple: &Tuple<'b>) -> [Val<'b>; 4] {
    std::array::from_fn(|part| tuple[part].value)
}

/// Both sides move to their common mean. Lanes that merge in opposite orders get the same bits.
fn merge_moments<'b>(a: &Tuple<'b>, b: &Tuple<'b>) -> Tuple<'b> {
    let (dtype, a @ [centre_a, sum_a, _, count_a], b @ [centre_b, sum_b, _, count_b]) =
        (a[0].dtype, moments(a), moments(b));
    let count = count_a + count_b;
    let share = |part: Val<'b>| part.tame_div(count.max(1.0));
    let rises = centre_a.lt(centre_b);
    let (low, high_count) = (rises.select(centre_a, centre_b), rises.select(count_b, count_a));
    let centre = (sum_a + sum_b).fma(share(count.like(1.0)), (centre_b - centre_a).abs().fma(share(high_count), low));
    let [a, b] = [a, b].map(|[own, sum, squares, count]| {
        let moved = (own - centre).fma(count, sum);
        [moved, (own - centre).fma(sum + moved, squares)]
    });
    [centre, a[0] + b[0], a[1] + b[1], count].map(|part| Element::new(dtype, part)).into_iter().collect()
}

/// As merging with one element, but without a division. The first element stays the centre, which costs few digits in
/// a short run.
pub fn add_to_moments<'b>(state: &Tuple<'b>, x: Element<'b>) -> Tuple<'b> {
    let [centre, sum, squares, count] = moments(state);
    let centre = count.eq(0.0).select(x.value, centre);
    let deviation = x.value - centre;
    let parts = [centre, sum + deviation, deviation.fma(deviation, squares), count + 1.0];
    parts.map(|part| Element::new(x.dtype, part)).into_iter().collect()
}

fn merge_by<'b>(formula: &Formula, a: &Tuple<'b>, b: &Tuple<'b>, scalar: &dyn Fn(usize, Type) -> Val<'b>) -> Tuple<'b> {
    let width = formula.results.len();
    let (has_a, has_b, lanes) = (a[width].value, b[width].value, Numbers { like: a[width].value, scalar });
    let parameter = |step: usize| match formula.steps[step].0 {
        fuselane_graph::Step::Read(place) => Some([a, b][place / width][place % width]),
        _ => None,
    };
    let mut evaluation = Evaluation::new(formula, &lanes, parameter);
    evaluation.compute(formula.results.iter().copied());
    let part = |(k, &result): (usize, &u32)| {
        Element::select(has_b.ne(0), Element::select(has_a.ne(0), evaluation.element(result), b[k]), a[k])
    };
    // CUDA 13.0's assembler turns an `or` of the flags into predicate logic, and drops a negation from that.
    formula.results.iter().enumerate().map(part).chain([Element::new(DType::Int32, has_a.max(has_b))]).collect()
}

/// All that a combiner needs beside its two tuples.
struct Numbers<'a, 'b> {
    like: Val<'b>,
    scalar: &'a dyn Fn(usize, Type) -> Val<'b>,
}

impl<'b> Lanes<'b> for Numbers<'_, 'b> {
    fn builder(&self) -> &'b Builder {
        self.like.builder()
    }

    fn count(&self) -> u16 {
        self.like.lanes()
    }

    fn read(&self, _: usize) -> Stored<'b> {
        unreachable!("a combiner's reads are known")
    }

    fn write(&self, _: usize, _: Stored<'b>) {
        unreachable!("a combiner stores nothing")
    }

    fn scalar(&self, scalar: usize, ty: Type) -> Val<'b> {
        (self.scalar)(scalar, ty)
    }
}
