//! Evaluates an expression over the fields of some rows, with SQL's NULLs.

use arrow_array::{Array, BooleanArray, Decimal128Array, FixedSizeBinaryArray, Int32Array, Int64Array};
use arrow_buffer::{BooleanBuffer, NullBuffer};

use crate::decimal::bounded;
use crate::{Arithmetic, Cell, Comparison, Decimal, Error, Expr, Result, Value, Vector, Width};

/// Some rows, with the fields that have been read for them.
#[derive(Clone)]
pub struct Frame {
    pub rows: usize,
    pub(crate) fields: Vec<Option<Vector>>,
}

/// Which rows a condition is true for, and which it is false for. It is NULL for the rest.
struct Truth {
    yes: BooleanBuffer,
    no: BooleanBuffer,
}

impl Truth {
    fn new(values: BooleanBuffer, nulls: Option<&NullBuffer>) -> Self {
        let no = !&values;
        match nulls {
            Some(valid) => Self { yes: &values & valid.inner(), no: &no & valid.inner() },
            None => Self { yes: values, no },
        }
    }

    fn of(rows: usize, truth: impl Fn(usize) -> Option<bool>) -> Self {
        let array: BooleanArray = (0..rows).map(truth).collect();
        Self::new(array.values().clone(), array.nulls())
    }

    fn not(self) -> Self {
        Self { yes: self.no, no: self.yes }
    }
}

impl Frame {
    pub fn new(rows: usize, fields: impl IntoIterator<Item = Vector>) -> Self {
        Self { rows, fields: fields.into_iter().map(Some).collect() }
    }

    #[inline]
    pub fn cells(&self, row: usize) -> impl Iterator<Item = Cell<'_>> {
        self.fields.iter().flatten().map(move |field| field.cell(row))
    }

    pub fn slice(&self, first: usize, rows: usize) -> Self {
        Self::new(rows, self.fields.iter().flatten().map(|field| field.slice(first, rows)))
    }

    pub fn keep(&mut self, kept: BooleanBuffer) {
        self.rows = kept.count_set_bits();
        let kept = BooleanArray::new(kept, None);
        self.fields.iter_mut().flatten().for_each(|vector| *vector = vector.filter(&kept));
    }

    /// The rows for which a condition is true.
    pub fn matches(&self, condition: &Expr) -> Result<BooleanBuffer> {
        Ok(self.truth(condition)?.yes)
    }

    pub fn eval(&self, expr: &Expr) -> Result<Vector> {
        Ok(match expr {
            Expr::Field(field) => self.fields[*field].clone().expect("an expression's fields have been read"),
            Expr::Const(value) => Vector::Const(value.clone()),
            Expr::Param(_) => unreachable!("parameters have been bound"),
            Expr::Arithmetic(op, width, operands) => {
                self.arithmetic(*op, *width, &self.eval(&operands[0])?, &self.eval(&operands[1])?)?
            }
            Expr::If(operands) => match self.matches(&operands[0])? {
                // A single row is evaluated as lazily as SQL says.
                holds if self.rows == 1 => self.eval(&operands[2 - usize::from(holds.value(0))])?,
                holds => self.choose(&holds, &self.eval(&operands[1])?, &self.eval(&operands[2])?),
            },
            Expr::Call(routine, arguments) => routine
                .eval(&arguments.iter().map(|argument| self.eval(argument)).collect::<Result<Vec<_>>>()?, self.rows)?,
            condition => {
                let Truth { yes, no } = self.truth(condition)?;
                let valid = NullBuffer::new(&yes | &no);
                Vector::Bool(BooleanArray::new(yes, (valid.null_count() > 0).then_some(valid)))
            }
        })
    }

    fn truth(&self, condition: &Expr) -> Result<Truth> {
        let all = || Truth::new(BooleanBuffer::new_set(self.rows), None);
        let and = |a: Truth, b: &dyn Fn() -> Result<Truth>| match self.rows == 1 && a.no.value(0) {
            true => Ok(a),
            false => b().map(|b| Truth { yes: &a.yes & &b.yes, no: &a.no | &b.no }),
        };
        Ok(match condition {
            Expr::And(terms) => terms.iter().try_fold(all(), |so_far, term| and(so_far, &|| self.truth(term)))?,
            Expr::Or(terms) => {
                terms.iter().try_fold(all(), |so_far, term| and(so_far, &|| self.truth(term).map(Truth::not)))?.not()
            }
            Expr::Not(operand) => self.truth(operand)?.not(),
            Expr::IsNull(operand) => {
                let operand = self.eval(operand)?;
                Truth::new(BooleanBuffer::collect_bool(self.rows, |row| operand.cell(row) == Cell::Null), None)
            }
            Expr::Compare(op, operands) => match &**operands {
                [left, Expr::Const(right)] => self.compare_with(*op, &self.eval(left)?, right),
                [Expr::Const(left), right] => self.compare_with(op.mirrored(), &self.eval(right)?, left),
                [left, right] => {
                    let (left, right) = (self.eval(left)?, self.eval(right)?);
                    Truth::of(self.rows, |row| match (left.cell(row), right.cell(row)) {
                        (Cell::Null, _) | (_, Cell::Null) => None,
                        (left, right) => Some(op.holds(left.order(right))),
                    })
                }
            },
            Expr::In(operands) => match &operands[1] {
                Expr::Const(Value::List(list)) => self.is_in(&self.eval(&operands[0])?, list),
                _ => Truth::of(self.rows, |_| None),
            },
            value => match self.eval(value)? {
                Vector::Bool(array) => Truth::new(array.values().clone(), array.nulls()),
                other => {
                    Truth::of(self.rows, |row| if let Cell::Bool(value) = other.cell(row) { Some(value) } else { None })
                }
            },
        })
    }

    fn compare_with(&self, op: Comparison, left: &Vector, right: &Value) -> Truth {
        match (left, right) {
            (_, Value::Null) => Truth::of(self.rows, |_| None),
            (Vector::Coded(codes, values), _) => {
                by_code(codes, values, |frame, values| frame.compare_with(op, values, right))
            }
            (Vector::Const(left), _) => {
                Truth::of(self.rows, |_| (!left.is_null()).then(|| op.holds(left.order(right))))
            }
            (Vector::Int(array), &Value::Int(right)) => {
                Truth::new(compare_all(op, array.values(), |left| left.into(), right), array.nulls())
            }
            (Vector::Narrow(array), &Value::Int(right)) => {
                Truth::new(compare_all(op, array.values(), |left| left, right), array.nulls())
            }
            (Vector::Fixed(array), Value::Bytes(right))
                if right.len() >= 8 && matches!(op, Comparison::Eq | Comparison::Ne) =>
            {
                // Addresses often begin alike, and seldom end so.
                let (width, bytes) = (array.value_length() as usize, array.value_data());
                let equals = |value: &[u8]| value.last_chunk::<8>() == right.last_chunk() && value == right;
                let equal = Truth::new(
                    BooleanBuffer::collect_bool(self.rows, |row| equals(&bytes[row * width..][..width])),
                    array.nulls(),
                );
                if op == Comparison::Eq { equal } else { equal.not() }
            }
            (_, Value::Above(floor)) if matches!(op, Comparison::Lt | Comparison::Le) => {
                self.compare_with(Comparison::Le, left, &floor.clone().into())
            }
            (_, Value::Above(floor)) if matches!(op, Comparison::Gt | Comparison::Ge) => {
                self.compare_with(Comparison::Gt, left, &floor.clone().into())
            }
            (_, Value::Above(_) | Value::NotHex) => {
                Truth::of(self.rows, |row| (left.cell(row) != Cell::Null).then_some(op == Comparison::Ne))
            }
            _ => Truth::of(self.rows, |row| {
                Some(left.cell(row)).filter(|left| *left != Cell::Null).map(|left| op.holds(left.order(right.into())))
            }),
        }
    }

    fn is_in(&self, operand: &Vector, list: &[Value]) -> Truth {
        if let Vector::Coded(codes, values) = operand {
            return by_code(codes, values, |frame, values| frame.is_in(values, list));
        }
        let absent = (!list.last().is_some_and(Value::is_null)).then_some(false);
        let items: Vec<_> =
            list.iter().filter(|item| !matches!(item, Value::Null | Value::Above(_) | Value::NotHex)).collect();
        if let (Vector::Fixed(array), Some(_)) = (operand, absent)
            && !list.is_empty()
        {
            let set: foldhash::HashSet<&[u8]> = items
                .iter()
                .filter_map(|item| if let Value::Bytes(bytes) = item { Some(&bytes[..]) } else { None })
                .collect();
            return Truth::new(
                BooleanBuffer::collect_bool(self.rows, |row| set.contains(array.value(row))),
                array.nulls(),
            );
        }

        Truth::of(self.rows, |row| match operand.cell(row) {
            Cell::Null => list.is_empty().then_some(false),
            cell if items.binary_search_by(|item| Cell::from(*item).order(cell)).is_ok() => Some(true),
            _ => absent,
        })
    }

    fn arithmetic(&self, op: Arithmetic, width: Width, left: &Vector, right: &Vector) -> Result<Vector> {
        if let (Vector::Int(left), &Vector::Const(Value::Int(right))) = (left, right)
            && let Ok(right) = i64::try_from(right)
            && right != 0
            && let Some(values) = apply_small(op, left.values(), right)
                .filter(|values| width != Width::Integer || values.iter().all(|&v| v as i32 as i64 == v))
        {
            return Ok(Vector::Int(Int64Array::new(values.into(), left.nulls().cloned())));
        }
        if let (Some(left), Some(right)) = (left.narrow(self.rows), right.narrow(self.rows)) {
            let values = left
                .values()
                .iter()
                .zip(right.values())
                .map(|(&a, &b)| op.narrow(a, b).filter(|&value| width.fits(value)));
            if let Some(values) = values.collect::<Option<Vec<_>>>() {
                return Ok(Vector::Narrow(Decimal128Array::new(
                    values.into(),
                    NullBuffer::union(left.nulls(), right.nulls()),
                )));
            }
        }
        let one = |row| {
            let (a, b) = (left.cell(row).to_value(), right.cell(row).to_value());
            let divides = matches!(op, Arithmetic::Divide | Arithmetic::Remainder) && !a.is_null();
            if divides && b.order(&Value::Int(0)).is_eq() {
                return Err(Error::DivisionByZero);
            }
            match op.apply(&a, &b) {
                Value::Int(value) if !width.fits(value) => Err(Error::Overflow),
                value => bounded(value),
            }
        };
        Ok(Vector::Values((0..self.rows).map(one).collect::<Result<_>>()?))
    }

    fn choose(&self, condition: &BooleanBuffer, then: &Vector, otherwise: &Vector) -> Vector {
        if let (Some(then), Some(otherwise)) = (then.narrow(self.rows), otherwise.narrow(self.rows)) {
            let chosen = |row| if condition.value(row) { &then } else { &otherwise };
            let has_nulls = then.null_count() + otherwise.null_count() > 0;
            let valid =
                has_nulls.then(|| BooleanBuffer::collect_bool(self.rows, |row| chosen(row).is_valid(row)).into());
            return Vector::Narrow(Decimal128Array::new(
                (0..self.rows).map(|row| chosen(row).value(row)).collect(),
                valid,
            ));
        }
        let chosen = (0..self.rows).map(|row| if condition.value(row) { then } else { otherwise }.cell(row));
        if [then, otherwise].iter().any(|arm| {
            matches!(arm, Vector::Fixed(_) | Vector::Coded(..) | Vector::Bytes(_) | Vector::Const(Value::Bytes(_)))
        }) {
            return Vector::Bytes(
                chosen.map(|cell| if let Cell::Bytes(bytes) = cell { Some(bytes) } else { None }).collect(),
            );
        }
        Vector::Values(chosen.map(Cell::to_value).collect())
    }
}

/// Tests each value of a dictionary once, and gives each row the truth of its value.
fn by_code(codes: &Int32Array, values: &FixedSizeBinaryArray, test: impl Fn(&Frame, &Vector) -> Truth) -> Truth {
    let truth = test(&Frame { rows: values.len(), fields: Vec::new() }, &Vector::Fixed(values.clone()));
    let codes = codes.values();
    let spread = |of_value: &BooleanBuffer| match of_value.set_indices().take(2).collect::<Vec<_>>()[..] {
        [] => BooleanBuffer::new_unset(codes.len()),
        [only] => BooleanBuffer::collect_bool(codes.len(), |row| codes[row] == only as i32),
        _ => BooleanBuffer::collect_bool(codes.len(), |row| of_value.value(codes[row] as usize)),
    };
    let has_nulls = truth.yes.count_set_bits() + truth.no.count_set_bits() < values.len();
    if has_nulls {
        Truth { yes: spread(&truth.yes), no: spread(&truth.no) }
    } else {
        Truth::new(spread(&truth.yes), None)
    }
}

/// One loop for each comparison, so that none has a branch in it.
fn compare_all<T: Copy>(op: Comparison, values: &[T], widen: impl Fn(T) -> i128, right: i128) -> BooleanBuffer {
    let rows = values.len();
    match op {
        Comparison::Eq => BooleanBuffer::collect_bool(rows, |row| widen(values[row]) == right),
        Comparison::Lt => BooleanBuffer::collect_bool(rows, |row| widen(values[row]) < right),
        Comparison::Gt => BooleanBuffer::collect_bool(rows, |row| widen(values[row]) > right),
        Comparison::Ne => !&compare_all(Comparison::Eq, values, widen, right),
        Comparison::Ge => !&compare_all(Comparison::Lt, values, widen, right),
        Comparison::Le => !&compare_all(Comparison::Gt, values, widen, right),
    }
}

fn apply_small(op: Arithmetic, left: &[i64], right: i64) -> Option<Vec<i64>> {
    fn all(left: &[i64], apply: impl Fn(i64) -> (i64, bool)) -> Option<Vec<i64>> {
        let mut overflowed = false;
        let values = left
            .iter()
            .map(|&left| apply(left))
            .inspect(|result| overflowed |= result.1)
            .map(|result| result.0)
            .collect();
        (!overflowed).then_some(values)
    }
    match op {
        Arithmetic::Add => all(left, |left| left.overflowing_add(right)),
        Arithmetic::Subtract => all(left, |left| left.overflowing_sub(right)),
        Arithmetic::Multiply => all(left, |left| left.overflowing_mul(right)),
        Arithmetic::Divide => all(left, |left| left.overflowing_div(right)),
        Arithmetic::Remainder => all(left, |left| left.overflowing_rem(right)),
    }
}

impl Arithmetic {
    #[inline]
    fn narrow(self, a: i128, b: i128) -> Option<i128> {
        match self {
            Self::Add => a.checked_add(b),
            Self::Subtract => a.checked_sub(b),
            Self::Multiply => a.checked_mul(b),
            Self::Divide => a.checked_div(b),
            Self::Remainder => a.checked_rem(b),
        }
    }

    /// A divisor is not zero.
    pub fn apply(self, a: &Value, b: &Value) -> Value {
        match (a, b) {
            (Value::Null, _) | (_, Value::Null) => Value::Null,
            (&Value::Int(a), &Value::Int(b)) if let Some(result) = self.narrow(a, b) => Value::Int(result),
            _ => Decimal::of(a).apply(self, &Decimal::of(b)).into(),
        }
    }
}

impl Width {
    pub(crate) fn fits(self, value: i128) -> bool {
        match self {
            Self::Integer => i32::try_from(value).is_ok(),
            Self::Bigint => i64::try_from(value).is_ok(),
            Self::Any => true,
        }
    }
}
