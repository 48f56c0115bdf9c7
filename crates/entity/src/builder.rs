//! SQL's operators, as the nodes of a plan. Equal nodes are made once.

use nuthatch_model::FeedId;
use nuthatch_query::{Comparison, Expr, Order, Routine, Value};

use crate::plan::{Id, Node, Plan};

/// The most operators in a plan, columns in one, and operators that a row may pass through between two that hold state.
const MAX_OPERATORS: usize = 2_000;

#[derive(Default)]
pub struct Builder {
    nodes: Vec<Node>,
    /// For each column of each node, whether it may hold one number at several scales.
    scaled: Vec<Vec<bool>>,
}

/// Rows that a [`Builder`] has described. Expressions over them name columns as [`Expr::Field`].
#[derive(Clone, Copy)]
pub struct Relation {
    id: Id,
    pub width: usize,
}

pub struct Aggregate {
    pub function: Function,
    /// NULL for the rows that do not count.
    pub argument: Expr,
    pub is_distinct: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Function {
    Count,
    Sum,
    Average,
    Min,
    Max,
}

impl Builder {
    /// `None` if the plan is too large.
    pub fn finish(&self, result: Relation) -> Option<Plan> {
        let mut costs: Vec<usize> = Vec::new();
        for node in &self.nodes {
            let inputs = node.inputs().iter().filter(|_| node.is_stateless());
            costs.push(inputs.fold(1, |cost, &input| costs[input].saturating_add(cost)));
        }
        let mut used = Self::default();
        let result = used.copy(&self.nodes, result.id).id;
        costs.into_iter().all(|cost| cost <= MAX_OPERATORS).then_some(Plan { nodes: used.nodes, result })
    }

    pub fn is_full(&self) -> bool {
        self.nodes.len() > MAX_OPERATORS || self.scaled.last().is_some_and(|columns| columns.len() > MAX_OPERATORS)
    }

    /// The result of another plan.
    pub fn import(&mut self, plan: &Plan) -> Relation {
        self.copy(&plan.nodes, plan.result)
    }

    fn copy(&mut self, nodes: &[Node], result: Id) -> Relation {
        let mut is_used = vec![false; result + 1];
        is_used[result] = true;
        for id in (0..=result).rev() {
            if is_used[id] {
                nodes[id].inputs().iter().for_each(|&input| is_used[input] = true);
            }
        }
        let mut copies = vec![Relation { id: 0, width: 0 }; result + 1];
        for id in (0..=result).filter(|&id| is_used[id]) {
            copies[id] =
                self.add(nodes[id].reading(nodes[id].inputs().iter().map(|&input| copies[input].id).collect()));
        }
        copies[result]
    }

    pub fn unit(&mut self) -> Relation {
        self.add(Node::Unit)
    }

    pub fn table(&mut self, feed: FeedId, columns: Vec<Expr>) -> Relation {
        self.add(Node::Table { feed: feed.0, columns })
    }

    pub fn filter(&mut self, input: Relation, terms: Vec<Expr>) -> Relation {
        if terms.is_empty() { input } else { self.add(Node::Filter(input.id, Expr::And(terms))) }
    }

    pub fn project(&mut self, input: Relation, columns: impl IntoIterator<Item = Expr>) -> Relation {
        self.add(Node::Project(input.id, columns.into_iter().collect()))
    }

    /// The last `arrays` columns give way to their elements, and the elements' position follows.
    pub fn unnest(&mut self, input: Relation, arrays: usize) -> Relation {
        self.add(Node::Unnest(input.id, arrays))
    }

    pub fn union(&mut self, inputs: [Relation; 2]) -> Relation {
        self.add(Node::Union(inputs.map(|input| input.id).into()))
    }

    /// The pairs of rows for which all `terms` hold. Those number the right columns after the left.
    pub fn join(&mut self, left: Relation, right: Relation, terms: Vec<Expr>) -> Relation {
        let side = |expr: &Expr| {
            let fields = Expr::fields([expr]);
            [fields.range(left.width..).next().is_none(), fields.range(..left.width).next().is_none()]
        };
        let (mut keys, mut filters, mut rest) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()], Vec::new());
        for term in terms {
            match (&term, side(&term).iter().position(|&is_enough| is_enough)) {
                (_, Some(only)) => filters[only].push(term),
                (Expr::Compare(Comparison::Eq, pair), _)
                    if let Some(l) = (0..2).find(|&l| side(&pair[l])[0] && side(&pair[1 - l])[1]) =>
                {
                    keys[0].push(pair[l].clone());
                    keys[1].push(pair[1 - l].clone());
                }
                _ => rest.push(term),
            }
        }
        let count = keys[0].len();
        let sides = [(0, left, 0), (1, right, left.width)].map(|(i, input, offset)| {
            let own = |expr: &Expr| {
                expr.replace(&|leaf| if let Expr::Field(at) = leaf { Some(Expr::Field(at - offset)) } else { None })
            };
            let input = self.filter(input, filters[i].iter().map(own).collect());
            let keyed = self.keyed(input, &keys[i].iter().map(own).collect::<Vec<_>>(), fields(0..input.width));
            self.filter(keyed, fields(0..count).map(Expr::is_not_null).collect()).id
        });
        let joined = self.add(Node::Join { sides, keys: count });
        let joined = self.project(joined, fields(count..joined.width));
        self.filter(joined, rest)
    }

    pub fn left_join(&mut self, left: Relation, right: Relation, terms: Vec<Expr>) -> Relation {
        let (joined, unmatched) = (self.join(left, right, terms.clone()), self.anti_join(left, right, terms));
        let padded = self.project(unmatched, fields(0..left.width).chain(nulls(right.width)));
        self.union([joined, padded])
    }

    /// The left rows that have a partner.
    pub fn semi_join(&mut self, left: Relation, right: Relation, terms: Vec<Expr>) -> Relation {
        let joined = self.join(left, right, terms);
        let matched = self.project(joined, fields(0..left.width));
        let matched = self.add(Node::Sum { input: matched.id, keys: left.width, values: 0 });
        self.add(Node::Join { sides: [left.id, matched.id], keys: left.width })
    }

    /// The left rows that have none.
    pub fn anti_join(&mut self, left: Relation, right: Relation, terms: Vec<Expr>) -> Relation {
        let matched = self.semi_join(left, right, terms);
        let matched = self.add(Node::Negate(matched.id));
        self.union([left, matched])
    }

    /// The first row of each key.
    pub fn first(&mut self, input: Relation, keys: &[Expr], order: Vec<(Expr, Order)>) -> Relation {
        let (sorted, order): (Vec<_>, Vec<_>) = order.into_iter().unzip();
        let keyed = self.keyed(input, keys, sorted.into_iter().chain(fields(0..input.width)));
        let first = self.add(Node::First { input: keyed.id, keys: keys.len(), order });
        self.project(first, fields(first.width - input.width..first.width))
    }

    /// The keys and then the aggregates. With no keys there is always one row.
    pub fn group(&mut self, input: Relation, keys: Vec<Expr>, mut aggregates: Vec<Aggregate>) -> Relation {
        let (count, wanted) = (keys.len(), aggregates.len());
        // 1.0 and 1.00 are one group, which is shown as one of the two.
        let mut shown: Vec<usize> = (0..count).collect();
        for (i, key) in keys.iter().enumerate().filter(|(_, key)| self.is_scaled(input.id, key)) {
            shown[i] = count + aggregates.len();
            aggregates.push(Aggregate { function: Function::Min, argument: key.clone(), is_distinct: false });
        }
        let mut rows = self.keyed(input, &keys, aggregates.iter().map(|aggregate| aggregate.argument.clone()));
        if count == 0 {
            let unit = self.unit();
            let empty = self.project(unit, nulls(rows.width));
            rows = self.union([rows, empty]);
        }
        let all: Vec<_> = aggregates.iter().zip(fields(count..rows.width)).collect();
        let is_plain = |aggregate: &Aggregate| {
            !aggregate.is_distinct && !matches!(aggregate.function, Function::Min | Function::Max)
        };
        let plain = all.iter().filter(|(aggregate, _)| is_plain(aggregate));
        let mut groups =
            self.totals(rows, count, plain.map(|(aggregate, value)| (aggregate.function, value.clone())).collect());
        let (mut columns, mut plain_columns): (Vec<_>, _) = ((0..count).collect(), count..);
        for (aggregate, value) in all {
            if is_plain(aggregate) {
                columns.extend(plain_columns.next());
                continue;
            }
            let values = self.project(rows, fields(0..count).chain([value]));
            let own = match aggregate.function {
                Function::Min | Function::Max => {
                    let order = vec![Order { descending: aggregate.function == Function::Max, nulls_first: false }];
                    self.add(Node::First { input: values.id, keys: count, order })
                }
                function => {
                    let distinct = self.group(values, fields(0..=count).collect(), Vec::new());
                    let distinct = self.keyed(distinct, &fields(0..count).collect::<Vec<_>>(), [Expr::Field(count)]);
                    self.totals(distinct, count, vec![(function, Expr::Field(count))])
                }
            };
            columns.push(groups.width);
            groups = self.add(Node::Join { sides: [groups.id, own.id], keys: count });
        }
        self.project(groups, shown.into_iter().chain(count..count + wanted).map(|at| Expr::Field(columns[at])))
    }

    /// Counts, sums and averages by the first `keys` columns.
    fn totals(&mut self, input: Relation, keys: usize, wanted: Vec<(Function, Expr)>) -> Relation {
        let (null, zero) = (|| Expr::Const(Value::Null), || Expr::Const(Value::Int(0)));
        let values = wanted.iter().map(|(function, value)| match function {
            Function::Count => Expr::choose(value.clone().is_not_null(), zero(), null()),
            _ => value.clone(),
        });
        let input = self.project(input, fields(0..keys).chain(values));
        let sums = self.add(Node::Sum { input: input.id, keys, values: wanted.len() });
        let results = wanted.iter().zip((keys..).step_by(2)).map(|((function, _), at)| {
            let count = Expr::Field(at);
            let total = Expr::choose(Expr::compare(Comparison::Eq, count.clone(), zero()), null(), Expr::Field(at + 1));
            match function {
                Function::Count => count,
                Function::Sum => total,
                _ => Expr::Call(Routine::Quotient, vec![total, count]),
            }
        });
        self.project(sums, fields(0..keys).chain(results))
    }

    /// Keys that are the same values where they are equal, and then other columns.
    fn keyed(&mut self, input: Relation, keys: &[Expr], rest: impl IntoIterator<Item = Expr>) -> Relation {
        let exact =
            |key: &Expr| if self.is_scaled(input.id, key) { key.clone().call(Routine::Trim) } else { key.clone() };
        let keys: Vec<_> = keys.iter().map(exact).collect();
        self.project(input, keys.into_iter().chain(rest))
    }

    fn is_scaled(&self, input: Id, expr: &Expr) -> bool {
        !matches!(expr, Expr::Call(Routine::Trim | Routine::Fit(_), _))
            && expr.nodes().any(|node| match node {
                Expr::Field(column) => self.scaled[input][*column],
                Expr::Call(routine, _) => {
                    matches!(routine, Routine::Quotient | Routine::Round(1.., _) | Routine::Parse { .. })
                }
                other => matches!(other, Expr::Const(Value::Decimal(_))),
            })
    }

    fn add(&mut self, node: Node) -> Relation {
        if let Some(id) = self.nodes.iter().position(|known| *known == node) {
            return Relation { id, width: self.scaled[id].len() };
        }
        let of = |input: &Id| &self.scaled[*input][..];
        // A trimmed number is no key to worry about, but a sum or product of it is.
        let computed =
            |input: Id, expr: &Expr| matches!(expr, Expr::Call(Routine::Trim, _)) || self.is_scaled(input, expr);
        let scaled: Vec<bool> = match &node {
            Node::Unit => Vec::new(),
            Node::Table { columns, .. } => vec![false; columns.len()],
            Node::Filter(input, _) | Node::Negate(input) | Node::First { input, .. } => of(input).into(),
            Node::Project(input, columns) => columns.iter().map(|column| computed(*input, column)).collect(),
            Node::Unnest(input, _) => [of(input), &[false]].concat(),
            Node::Union(inputs) => {
                (0..of(&inputs[0]).len()).map(|at| inputs.iter().any(|input| of(input)[at])).collect()
            }
            Node::Join { sides: [left, right], keys } => [of(left), &of(right)[*keys..]].concat(),
            Node::Sum { input, keys, .. } => {
                let (keys, values) = of(input).split_at(*keys);
                keys.iter().copied().chain(values.iter().flat_map(|&total| [false, total])).collect()
            }
        };
        let relation = Relation { id: self.nodes.len(), width: scaled.len() };
        self.nodes.push(node);
        self.scaled.push(scaled);
        relation
    }
}

fn fields(columns: impl IntoIterator<Item = usize>) -> impl Iterator<Item = Expr> {
    columns.into_iter().map(Expr::Field)
}

fn nulls(count: usize) -> impl Iterator<Item = Expr> {
    std::iter::repeat_n(Expr::Const(Value::Null), count)
}
