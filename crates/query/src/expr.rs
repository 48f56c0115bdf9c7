//! The expression form. Entities store it, so variants are only ever appended.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use nuthatch_model::{Layout, Origin};
use serde::{Deserialize, Serialize};

use crate::{Routine, Value};

/// Postgres counts time in microseconds from the year 2000.
const POSTGRES_EPOCH_SECONDS: i128 = 946_684_800;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Expr {
    Field(usize),
    Const(Value),
    /// A value that is known only when the scan begins. See [`Expr::bind`].
    Param(usize),
    Compare(Comparison, Box<[Expr; 2]>),
    /// The second operand is a list.
    In(Box<[Expr; 2]>),
    And(Vec<Expr>),
    Or(Vec<Expr>),
    Not(Box<Expr>),
    IsNull(Box<Expr>),
    /// In a scan, a divisor is never zero.
    Arithmetic(Arithmetic, Width, Box<[Expr; 2]>),
    /// A condition, the value if it is true, and the value otherwise.
    If(Box<[Expr; 3]>),
    Call(Routine, Vec<Expr>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Comparison {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    /// Rounds towards zero.
    Divide,
    Remainder,
}

/// What a result must fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Width {
    Integer,
    Bigint,
    Any,
}

impl Comparison {
    pub(crate) fn holds(self, order: Ordering) -> bool {
        match self {
            Self::Eq => order.is_eq(),
            Self::Ne => order.is_ne(),
            Self::Lt => order.is_lt(),
            Self::Le => order.is_le(),
            Self::Gt => order.is_gt(),
            Self::Ge => order.is_ge(),
        }
    }

    /// The same comparison with its operands swapped.
    pub fn mirrored(self) -> Self {
        match self {
            Self::Lt => Self::Gt,
            Self::Le => Self::Ge,
            Self::Gt => Self::Lt,
            Self::Ge => Self::Le,
            same => same,
        }
    }
}

impl Expr {
    pub fn column(origin: Origin) -> Self {
        match origin {
            Origin::Field(field) => Self::Field(field),
            Origin::Time { seconds } => Self::Field(seconds).to_time(),
            Origin::Seq { log_index } => {
                let block = Self::Field(Layout::BLOCK).with(Arithmetic::Multiply, 1 << 20);
                Self::Arithmetic(Arithmetic::Add, Width::Bigint, Box::new([block, Self::Field(log_index)]))
            }
        }
    }

    /// The time that some Unix seconds stand for.
    pub fn to_time(self) -> Self {
        self.with(Arithmetic::Subtract, POSTGRES_EPOCH_SECONDS).with(Arithmetic::Multiply, 1_000_000)
    }

    /// Arithmetic on a `bigint` and a constant.
    pub fn with(self, op: Arithmetic, constant: i128) -> Self {
        Self::Arithmetic(op, Width::Bigint, Box::new([self, Self::Const(Value::Int(constant))]))
    }

    pub fn call(self, routine: Routine) -> Self {
        Self::Call(routine, vec![self])
    }

    pub fn choose(condition: Self, then: Self, otherwise: Self) -> Self {
        Self::If(Box::new([condition, then, otherwise]))
    }

    pub fn is_not_null(self) -> Self {
        !Self::IsNull(Box::new(self))
    }

    pub fn compare(comparison: Comparison, left: Self, right: Self) -> Self {
        Self::Compare(comparison, Box::new([left, right]))
    }

    /// A copy with each parameter replaced by its value.
    pub fn bind(&self, params: &[Value]) -> Self {
        self.replace(&|leaf| {
            if let Self::Param(param) = leaf { Some(Self::Const(params[*param].clone())) } else { None }
        })
    }

    /// A copy in which `other` may put something else for each field, constant and parameter.
    pub fn replace(&self, other: &dyn Fn(&Self) -> Option<Self>) -> Self {
        let bind = |expr: &Self| expr.replace(other);
        match self {
            Self::Field(_) | Self::Const(_) | Self::Param(_) => other(self).unwrap_or_else(|| self.clone()),
            Self::Call(routine, arguments) => Self::Call(*routine, arguments.iter().map(bind).collect()),
            Self::Compare(op, operands) => Self::Compare(*op, Box::new(operands.each_ref().map(bind))),
            Self::In(operands) => Self::In(Box::new(operands.each_ref().map(bind))),
            Self::And(terms) => Self::And(terms.iter().map(bind).collect()),
            Self::Or(terms) => Self::Or(terms.iter().map(bind).collect()),
            Self::Not(operand) => Self::Not(Box::new(bind(operand))),
            Self::IsNull(operand) => Self::IsNull(Box::new(bind(operand))),
            Self::Arithmetic(op, width, operands) => {
                Self::Arithmetic(*op, *width, Box::new(operands.each_ref().map(bind)))
            }
            Self::If(operands) => Self::If(Box::new(operands.each_ref().map(bind))),
        }
    }

    /// The fields that some expressions read.
    pub fn fields<'e>(exprs: impl IntoIterator<Item = &'e Self>) -> BTreeSet<usize> {
        exprs
            .into_iter()
            .flat_map(Self::nodes)
            .filter_map(|expr| if let Self::Field(field) = expr { Some(*field) } else { None })
            .collect()
    }

    /// This expression and all below it.
    pub fn nodes(&self) -> impl Iterator<Item = &Self> {
        let mut todo = vec![self];
        std::iter::from_fn(move || {
            let expr = todo.pop()?;
            match expr {
                Self::Field(_) | Self::Const(_) | Self::Param(_) => {}
                Self::Compare(_, operands) | Self::In(operands) | Self::Arithmetic(.., operands) => {
                    todo.extend(&**operands)
                }
                Self::And(terms) | Self::Or(terms) | Self::Call(_, terms) => todo.extend(terms),
                Self::Not(operand) | Self::IsNull(operand) => todo.push(operand),
                Self::If(operands) => todo.extend(&**operands),
            }
            Some(expr)
        })
    }
}

impl std::ops::Not for Expr {
    type Output = Self;

    fn not(self) -> Self {
        Self::Not(Box::new(self))
    }
}
