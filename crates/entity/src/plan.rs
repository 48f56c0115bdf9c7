//! The operators that an entity is reduced to. Plans are stored, under a format number that the extension keeps.

use nuthatch_model::FeedId;
use nuthatch_query::{Expr, Order};
use serde::{Deserialize, Serialize};

/// A position among a plan's nodes. Each node reads only earlier ones.
pub(crate) type Id = usize;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub(crate) nodes: Vec<Node>,
    pub(crate) result: Id,
}

/// Where a node has `keys`, they are the first columns of its inputs and of its own rows. Keys match
/// when they are the same values, NULL included.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Node {
    /// One row with no columns.
    Unit,
    Table {
        feed: [u8; 32],
        columns: Vec<Expr>,
    },
    Filter(Id, Expr),
    Project(Id, Vec<Expr>),
    /// Replaces that many last columns, which are JSON arrays, with their elements side by side,
    /// and appends the elements' position.
    Unnest(Id, usize),
    Union(Vec<Id>),
    Negate(Id),
    /// The keys, and then the other columns of each side.
    Join {
        sides: [Id; 2],
        keys: usize,
    },
    /// The keys, and then for each of `values` more columns how many are not NULL and their total.
    Sum {
        input: Id,
        keys: usize,
        values: usize,
    },
    /// The first row of each key, by the columns that follow the keys.
    First {
        input: Id,
        keys: usize,
        order: Vec<Order>,
    },
}

/// A table that a plan reads.
pub struct Source<'p> {
    pub(crate) node: Id,
    pub feed: FeedId,
    pub columns: &'p [Expr],
}

impl Plan {
    pub fn sources(&self) -> impl Iterator<Item = Source<'_>> {
        self.nodes.iter().enumerate().filter_map(|(node, table)| match table {
            Node::Table { feed, columns } => Some(Source { node, feed: FeedId(*feed), columns }),
            _ => None,
        })
    }

    /// The nodes with state or rows of their own that reach a node through others that have none.
    pub(crate) fn origins(&self, id: Id) -> Vec<Id> {
        let node = &self.nodes[id];
        if !node.is_stateless() {
            return vec![id];
        }
        let mut origins: Vec<_> = node.inputs().iter().flat_map(|&input| self.origins(input)).collect();
        origins.sort_unstable();
        origins.dedup();
        origins
    }
}

impl Node {
    pub fn inputs(&self) -> &[Id] {
        match self {
            Self::Unit | Self::Table { .. } => &[],
            Self::Union(inputs) => inputs,
            Self::Join { sides, .. } => sides,
            Self::Filter(input, _)
            | Self::Project(input, _)
            | Self::Unnest(input, _)
            | Self::Negate(input)
            | Self::Sum { input, .. }
            | Self::First { input, .. } => std::slice::from_ref(input),
        }
    }

    /// The same node over other inputs.
    pub fn reading(&self, inputs: Vec<Id>) -> Self {
        match self.clone() {
            leaf @ (Self::Unit | Self::Table { .. }) => leaf,
            Self::Filter(_, condition) => Self::Filter(inputs[0], condition),
            Self::Project(_, columns) => Self::Project(inputs[0], columns),
            Self::Unnest(_, arrays) => Self::Unnest(inputs[0], arrays),
            Self::Union(_) => Self::Union(inputs),
            Self::Negate(_) => Self::Negate(inputs[0]),
            Self::Join { keys, .. } => Self::Join { sides: [inputs[0], inputs[1]], keys },
            Self::Sum { keys, values, .. } => Self::Sum { input: inputs[0], keys, values },
            Self::First { keys, order, .. } => Self::First { input: inputs[0], keys, order },
        }
    }

    pub fn is_stateless(&self) -> bool {
        matches!(self, Self::Filter(..) | Self::Project(..) | Self::Unnest(..) | Self::Union(_) | Self::Negate(_))
    }
}
