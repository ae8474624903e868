//! Runs a formula on one set of lanes. Every schedule calls this for the body of its loop.

use fuselane_graph::{DType, Effect, Formula, Kind, Op, Step};
use fuselane_ir::{Access, Builder, Field, Line, Pattern, Scalar, Type, Val};
use smallvec::SmallVec;

use crate::element::{Element, Stored, half, shifted, working_type};
use crate::operations::{self, from_bool};

/// What a schedule supplies for a set of lanes.
pub trait Lanes<'b> {
    fn builder(&self) -> &'b Builder;

    fn count(&self) -> u16;

    /// The elements of a read, as they lie in memory.
    fn read(&self, read: usize) -> Stored<'b>;

    fn write(&self, operand: usize, value: Stored<'b>);
    /// Where an operand's elements lie if no index moves them.
    fn place(&self, _: usize) -> Access<Val<'b>> {
        unreachable!("these lanes serve no formula with an index")
    }
    /// The elements of a read that lie further on by `bytes`, which is uniform or has all the lanes.
    fn fetch(&self, read: usize, dtype: DType, bytes: Val<'b>) -> Stored<'b> {
        let access = shifted(self.place(read), dtype, bytes);
        // An idle lane's offset may lie past the end.
        let mask = self.mask().filter(|_| bytes.lanes() > 1).or(access.mask);
        Stored::load(dtype, Access { mask, ..access }, self.count())
    }
    /// As `write`, but further on by uniform `bytes`.
    fn scatter(&self, operand: usize, dtype: DType, bytes: Val<'b>, value: Stored<'b>) {
        value.store(Access { mask: self.live(), ..shifted(self.place(operand), dtype, bytes) });
    }

    /// Says that a [`scatter`](Self::scatter) will follow.
    fn announce(&self, _operand: usize, _bytes: Val<'b>) {}

    /// The argument word of a scalar.
    fn scalar(&self, scalar: usize, ty: Type) -> Val<'b>;

    /// The lanes that stand for an element, if not all do.
    fn mask(&self) -> Option<Val<'b>> {
        None
    }

    /// Those of them that do not just repeat the work of others.
    fn live(&self) -> Option<Val<'b>> {
        self.mask()
    }

    /// Whether a read is a counter that is higher at each visit of a reduction.
    fn counts_up(&self, _: usize) -> bool {
        false
    }

    /// Whether a read has gone out already.
    fn has_fetched(&self, _: usize) -> bool {
        false
    }

    /// Whether a counter may go up by one from lane to lane, and half of the lanes are a value of their own.
    fn may_pair(&self, _counter: usize) -> bool {
        false
    }

    /// Where a value of these lanes can wait for a later pass, if there is such a place.
    fn shelf(&self, _: Scalar) -> Option<Access<Val<'b>>> {
        None
    }

    /// What a printed line says about the worker.
    fn whereabouts(&self) -> Vec<Field<Val<'b>>> {
        Vec::new()
    }
}

/// Which steps `steps` need, if those that are known need none.
pub fn needed_by(
    formula: &Formula,
    steps: impl IntoIterator<Item = u32>,
    is_known: impl Fn(usize) -> bool,
) -> Vec<bool> {
    let mut is_needed = vec![false; formula.steps.len()];
    steps.into_iter().for_each(|step| is_needed[step as usize] = true);
    for (number, (step, _)) in formula.steps.iter().enumerate().rev() {
        if is_needed[number] && !is_known(number) {
            step.operands().iter().for_each(|&operand| is_needed[operand as usize] = true);
        }
    }
    is_needed
}

/// The values of a formula's steps, each computed when it is first asked for.
pub struct Evaluation<'a, 'b> {
    formula: &'a Formula,
    lanes: &'a dyn Lanes<'b>,
    elements: Vec<Option<Element<'b>>>,
}

impl<'a, 'b> Evaluation<'a, 'b> {
    /// `known` gives the steps that come from elsewhere, such as the results of reductions.
    pub fn new(
        formula: &'a Formula,
        lanes: &'a dyn Lanes<'b>,
        known: impl FnMut(usize) -> Option<Element<'b>>,
    ) -> Self {
        Self { formula, lanes, elements: (0..formula.steps.len()).map(known).collect() }
    }

    /// Computes `steps` and what they need, in the formula's order.
    pub fn compute(&mut self, steps: impl IntoIterator<Item = u32>) {
        let is_needed = needed_by(self.formula, steps, |step| self.elements[step].is_some());
        // Reads wait for their first use, so that they hold no register before it.
        for number in (0..is_needed.len())
            .filter(|&number| is_needed[number] && !self.formula.steps[number].0.operands().is_empty())
        {
            self.element(number as u32);
        }
    }

    /// An offset, with one lane if all are equal.
    pub fn offset(&mut self, number: u32) -> Val<'b> {
        let is_repeated = |read| self.lanes.count() == 1 || self.lanes.place(read).pattern == Pattern::Broadcast;
        let is_needed = needed_by(self.formula, [number], |_| false);
        let varies = |((step, _), _): (&(Step, DType), &bool)| {
            matches!(step, Step::Effect(..)) || step.read().is_some_and(|read| !is_repeated(read))
        };
        let is_uniform = !self.formula.steps.iter().zip(&is_needed).filter(|(_, is_needed)| **is_needed).any(varies);
        let value = self.element(number).value;
        if is_uniform { value.first_lane() } else { value }
    }

    pub fn into_elements(self) -> Vec<Option<Element<'b>>> {
        self.elements
    }

    /// A step whose operands are computed or need no computing.
    pub fn element(&mut self, number: u32) -> Element<'b> {
        if let Some(element) = self.elements[number as usize] {
            return element;
        }
        let (step, dtype) = &self.formula.steps[number as usize];
        let operands: SmallVec<Element, 4> = step.operands().iter().map(|&operand| self.element(operand)).collect();
        let scalar = if *dtype == DType::Bool { Scalar::I32 } else { working_type(*dtype) };
        let ty = Type { scalar, lanes: self.lanes.count() };
        let plain = |value: Val<'b>| Element::new(*dtype, if *dtype == DType::Bool { value.ne(0) } else { value });
        let element = match step {
            Step::Fetch(read, offset) => {
                Element::from_stored(*dtype, self.lanes.fetch(*read, *dtype, self.offset(*offset)))
            }
            Step::Constant(0) if half(*dtype).is_some() && dtype.kind() == Kind::Float => {
                let zero = |scalar| self.lanes.builder().constant_word(0, ty.with(scalar));
                plain(zero(scalar)).stored_as(Some(zero(Scalar::I32)))
            }
            Step::Apply(Op::Check, _) => {
                Element::new(*dtype, crate::fault::check([0, 1, 2, 3].map(|k| operands[k].value), self.lanes.live()))
            }
            Step::Apply(op @ (Op::Uniform | Op::Normal), steps) => {
                let may_pair =
                    matches!(self.formula.steps[steps[1] as usize].0, Step::Read(read) if self.lanes.may_pair(read));
                operations::draw(*op, [0, 1].map(|k| operands[k].value), *dtype, may_pair)
            }
            Step::Read(read) => Element::from_stored(*dtype, self.lanes.read(*read)),
            Step::Scalar(scalar) => plain(self.lanes.scalar(*scalar, ty)),
            Step::Constant(word) => plain(self.lanes.builder().constant_word(*word, ty)),
            Step::Apply(op, _) => operations::apply(*op, &operands, *dtype),
            Step::Effect(Effect::Clock, _) => {
                let [real, imaginary] = operands[0].parts().map(|part| numeric(part).bits());
                plain(if operands[0].dtype.kind() == Kind::Complex { real ^ imaginary } else { real }.clock())
            }
            Step::Effect(Effect::Print(name), _) => {
                print(self.lanes, name, operands[0].exact(), operands[1].value);
                operands[0]
            }
            Step::Reduce(..) => unreachable!("the schedule supplies reductions"),
        };
        *self.elements[number as usize].insert(element)
    }
}

/// Computes and stores the results of a formula without reductions. Every read comes before the first write.
pub fn evaluate<'b>(formula: &Formula, lanes: &dyn Lanes<'b>) {
    evaluate_around(formula, lanes, || ());
}

/// The same, with other work between its reads and its writes.
pub fn evaluate_around<'b>(formula: &Formula, lanes: &dyn Lanes<'b>, between: impl FnOnce()) {
    let mut evaluation = Evaluation::new(formula, lanes, |_| None);
    evaluation.compute(0..formula.steps.len() as u32);
    let values: Vec<_> = formula.results.iter().map(|&result| evaluation.element(result).to_stored()).collect();
    between();
    values.into_iter().zip(formula.reads()..).for_each(|(value, operand)| lanes.write(operand, value));
}

/// A mask as 0 and 1, and any other value as it is.
pub fn numeric(value: Val<'_>) -> Val<'_> {
    if value.scalar() == Scalar::Bool { from_bool(value, Scalar::I32) } else { value }
}

fn print<'b>(lanes: &dyn Lanes<'b>, name: &str, element: Element<'b>, position: Val<'b>) {
    let ([real, imaginary], text) = (element.parts(), |text: &str| Field::Text(text.into()));
    let mut fields = vec![text(name), text("["), Field::Number(position), text("] = ")];
    fields.extend(match element.dtype {
        DType::UInt32 => vec![Field::Unsigned(real.convert(Scalar::I64) & 0xffff_ffff)],
        DType::UInt64 => vec![Field::Unsigned(real)],
        dtype if dtype.kind() == Kind::Complex => {
            vec![text("("), Field::Number(real), text(", "), Field::Number(imaginary), text(")")]
        }
        _ => vec![Field::Number(numeric(real))],
    });
    fields.extend(lanes.whereabouts());
    lanes.builder().print(&Line { fields, lanes: lanes.count(), mask: lanes.mask() });
}
