//! A feed is the stored rows of one table, named by everything that can change them.
//!
//! Nests that ask for the same rows get the same feed, which is how history is shared and adopted.
//! So an identity must cover every input of its [`Recipe`], and no alias, comment or endpoint.

use std::sync::Arc;

use alloy_primitives::Address;
use nuthatch_model::{Block, FeedId, Identity, Layout, Timestamps, Type};

use crate::names::Names;
use crate::{Derived, Event};

#[derive(Debug)]
pub struct Feed {
    pub id: FeedId,
    pub layout: Layout,
    pub timestamps: Timestamps,
    pub recipe: Recipe,
    /// An event table whose last field is the sender of each log's transaction.
    pub has_senders: bool,
}

#[derive(Debug)]
pub enum Recipe {
    /// The logs that a matcher takes.
    Decoded(Matcher),
    /// The logs that a matcher is offered and that no entry of the nest decodes. The last entry to
    /// be offered a log records it, so those offered to a `later` one are left out.
    Undecoded { matcher: Matcher, later: Vec<Emitter> },
    /// The addresses that some rules announce.
    Children(Vec<Rule>),
    /// Rows that take more than logs: calls, blocks, transactions or a handler.
    Derived(Derived),
}

/// Takes the logs of a source that decode as an event, unless a rival decodes them first.
#[derive(Clone, Debug)]
pub struct Matcher {
    pub event: Arc<Event>,
    pub source: Source,
    pub rivals: Vec<Rival>,
}

#[derive(Clone, Debug)]
pub enum Source {
    Contracts(Vec<Emitter>),
    /// The rows of a children feed, each from the block that announces it.
    Children(Arc<Feed>),
}

/// A contract, or with no address any member of the source, from a block on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Emitter {
    pub address: Option<Address>,
    pub start: Block,
}

/// An earlier entry of the nest that has an event with the same topic0.
#[derive(Clone, Debug)]
pub struct Rival {
    pub emitter: Emitter,
    pub event: Arc<Event>,
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub matcher: Matcher,
    /// The position of the parameter that holds the child or children.
    pub param: usize,
    pub start: Block,
}

impl Feed {
    pub(crate) fn new(chain_id: i64, timestamps: Timestamps, recipe: Recipe) -> Arc<Self> {
        Self::build(chain_id, timestamps, recipe, false)
    }

    pub(crate) fn with_senders(chain_id: i64, timestamps: Timestamps, matcher: Matcher) -> Arc<Self> {
        Self::build(chain_id, timestamps, Recipe::Decoded(matcher), true)
    }

    fn build(chain_id: i64, timestamps: Timestamps, recipe: Recipe, has_senders: bool) -> Arc<Self> {
        let mut id = Identity::new("feed");
        id.number(chain_id);
        let (layout, timestamps) = match &recipe {
            Recipe::Decoded(matcher) => {
                id.bytes("decoded").bytes(matcher.identity());
                for keys in matcher.event.params.iter().map(|param| &param.keys) {
                    id.bytes(keys.as_ref().map(|keys| keys.join(",")).unwrap_or_default());
                }
                let (mut layout, mut names) = event_layout(&matcher.event, timestamps);
                if has_senders {
                    id.bytes("senders");
                    layout.push_nullable(&names.take("tx_from"), Type::Fixed(20));
                }
                (layout, timestamps)
            }
            Recipe::Undecoded { matcher, later } => {
                id.bytes("undecoded").bytes(matcher.identity()).set(later.iter().map(Emitter::identity));
                (Layout::undecoded(), Timestamps::Never)
            }
            Recipe::Children(rules) => {
                id.bytes("children").set(rules.iter().map(Rule::identity));
                (Layout::children(timestamps), timestamps)
            }
            Recipe::Derived(derived) => {
                id.bytes("derived").bytes(derived.identity());
                (derived.layout(timestamps), timestamps)
            }
        };
        for field in &layout.fields {
            id.bytes(&field.name).number(field.nullable.into());
        }
        Arc::new(Self { id: FeedId(id.finish()), layout, timestamps, recipe, has_senders })
    }

    /// The logs that its rows follow from.
    pub fn matchers(&self) -> Vec<&Matcher> {
        match &self.recipe {
            Recipe::Decoded(matcher) | Recipe::Undecoded { matcher, .. } => vec![matcher],
            Recipe::Children(rules) => rules.iter().map(|rule| &rule.matcher).collect(),
            Recipe::Derived(derived) => derived.inputs().iter().flat_map(|input| input.matchers()).collect(),
        }
    }

    /// The first block that can have a row.
    pub fn start(&self) -> Block {
        let first = match &self.recipe {
            Recipe::Decoded(matcher) | Recipe::Undecoded { matcher, .. } => Some(matcher.source.start()),
            Recipe::Children(rules) => rules.iter().map(|rule| rule.start.max(rule.matcher.source.start())).min(),
            Recipe::Derived(derived) => derived.start(),
        };
        first.unwrap_or(0)
    }

    /// How many discoveries lie between a declared contract and the logs that this feed reads.
    pub fn depth(&self) -> usize {
        let depth = |matcher: &Matcher| match &matcher.source {
            Source::Contracts(_) => 0,
            Source::Children(children) => 1 + children.depth(),
        };
        self.matchers().into_iter().map(depth).max().unwrap_or(0)
    }
}

fn event_layout(event: &Event, timestamps: Timestamps) -> (Layout, Names) {
    let mut layout = Layout::event(timestamps);
    let mut names = Names::of_columns();
    for param in &event.params {
        let suffix = if param.is_hashed() { "_hash" } else { "" };
        layout.push(&names.take(&format!("{}{suffix}", param.name)), param.column_type());
    }
    (layout, names)
}

impl Source {
    fn start(&self) -> Block {
        match self {
            Self::Contracts(contracts) => contracts.iter().map(|contract| contract.start).min().unwrap_or(0),
            Self::Children(children) => children.start(),
        }
    }
}

impl Emitter {
    pub fn emits(&self, address: Address, block: Block) -> bool {
        block >= self.start && self.address.is_none_or(|own| own == address)
    }

    pub(crate) fn identity(&self) -> [u8; 32] {
        Identity::new("emitter").bytes(self.address.unwrap_or_default()).number(self.start).finish()
    }
}

impl Matcher {
    pub fn identity(&self) -> [u8; 32] {
        let mut id = Identity::new("matcher");
        id.bytes(shape(&self.event));
        match &self.source {
            Source::Contracts(contracts) => id.set(contracts.iter().map(Emitter::identity)),
            Source::Children(children) => id.bytes(children.id.0),
        };
        let rival = |r: &Rival| Identity::new("rival").bytes(r.emitter.identity()).bytes(shape(&r.event)).finish();
        id.set(self.rivals.iter().map(rival)).finish()
    }
}

impl Rule {
    pub(crate) fn identity(&self) -> [u8; 32] {
        Identity::new("rule").bytes(self.matcher.identity()).number(self.param as i64).number(self.start).finish()
    }
}

/// What decides whether a log decodes, and to which values.
fn shape(event: &Event) -> Vec<u8> {
    event.topic0.into_iter().chain(event.params.iter().map(|param| param.indexed.into())).collect()
}
