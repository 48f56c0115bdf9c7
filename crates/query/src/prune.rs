//! What can be said of an expression over a whole part, without decoding its rows.

use nuthatch_segment::{Bloom, Summary};

use crate::{Arithmetic, Comparison, Expr, Result, Value};

/// More values than this in a list cost more to look up in a bloom filter than they can save.
const MAX_BLOOM_PROBES: usize = 64;

/// Says whether a field, which has this bloom filter, may have a value.
type Probe<'p> = dyn FnMut(usize, Bloom, &[u8]) -> Result<bool> + 'p;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Verdict {
    /// The condition is true of no row.
    Never,
    Sometimes,
    Always,
}

impl Expr {
    /// The lowest and highest value, if they are known and no row is NULL.
    pub(crate) fn range(&self, summary: &Summary) -> Option<(Value, Value)> {
        match self {
            Self::Const(Value::Null | Value::List(_)) => None,
            Self::Const(value) => Some((value.clone(), value.clone())),
            Self::Field(field) => {
                let field = &summary.fields[*field];
                field.range.as_ref().filter(|_| field.nulls == 0).map(|(low, high)| (low.into(), high.into()))
            }
            Self::Arithmetic(op, width, operands) if *op != Arithmetic::Remainder => {
                let (a, b) = (operands[0].range(summary)?, operands[1].range(summary)?);
                let mut corners = [(&a.0, &b.0), (&a.0, &b.1), (&a.1, &b.0), (&a.1, &b.1)].map(|(a, b)| op.apply(a, b));
                corners.sort_by(Value::order);
                let [low, _, _, high] = corners;
                let fits = |value: &Value| !matches!(value, Value::Int(value) if !width.fits(*value));
                (fits(&low) && fits(&high)).then_some((low, high))
            }
            _ => None,
        }
    }

    pub(crate) fn verdict(&self, summary: &Summary) -> Verdict {
        let decide = |never: bool, always: bool| match (never, always) {
            (true, _) => Verdict::Never,
            (_, true) => Verdict::Always,
            _ => Verdict::Sometimes,
        };
        match self {
            Self::Const(value) => decide(*value != Value::Bool(true), true),
            Self::And(terms) => terms.iter().map(|term| term.verdict(summary)).min().unwrap_or(Verdict::Always),
            Self::Or(terms) => terms.iter().map(|term| term.verdict(summary)).max().unwrap_or(Verdict::Never),
            Self::Not(operand) => match &**operand {
                Self::IsNull(operand) => decide(false, operand.range(summary).is_some()),
                operand => decide(operand.verdict(summary) == Verdict::Always, false),
            },
            Self::IsNull(operand) => decide(operand.range(summary).is_some(), false),
            Self::Compare(_, operands) if operands.contains(&Self::Const(Value::Null)) => Verdict::Never,
            Self::Compare(op, operands) => {
                let Some((a, b)) = operands[0].range(summary).zip(operands[1].range(summary)) else {
                    return Verdict::Sometimes;
                };
                // Every order between these two may occur.
                let possible = a.0.order(&b.1)..=a.1.order(&b.0);
                let orders = [-1, 0, 1].map(|i| i.cmp(&0)).into_iter().filter(|order| possible.contains(order));
                decide(!orders.clone().any(|order| op.holds(order)), orders.into_iter().all(|order| op.holds(order)))
            }
            Self::In(operands) => match (operands[0].range(summary), &operands[1]) {
                (Some((low, high)), Self::Const(Value::List(list))) => {
                    let first = list.get(list.partition_point(|item| item.order(&low).is_lt()));
                    decide(first.is_none_or(|item| item.order(&high).is_gt()), low == high)
                }
                _ => Verdict::Sometimes,
            },
            _ => Verdict::Sometimes,
        }
    }

    /// False if the part's bloom filters show that the condition is true of no row.
    pub(crate) fn passes_blooms(&self, summary: &Summary, probe: &mut Probe<'_>) -> Result<bool> {
        let (field, values) = match self {
            Self::And(terms) | Self::Or(terms) => {
                let decisive = matches!(self, Self::Or(_));
                for term in terms {
                    if term.passes_blooms(summary, probe)? == decisive {
                        return Ok(decisive);
                    }
                }
                return Ok(!decisive);
            }
            Self::Compare(Comparison::Eq, operands) | Self::In(operands) => match &**operands {
                [Self::Field(field), Self::Const(Value::List(list))] if list.len() <= MAX_BLOOM_PROBES => {
                    (field, &list[..])
                }
                [Self::Field(field), Self::Const(value @ Value::Bytes(_))] => (field, std::slice::from_ref(value)),
                _ => return Ok(true),
            },
            _ => return Ok(true),
        };
        let Some(bloom) = summary.fields[*field].bloom else { return Ok(true) };
        for value in values {
            if let Value::Bytes(bytes) = value
                && probe(*field, bloom, bytes)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
