//! The sections of `nuthatch.toml` that go beyond events, and the tables that they add.

mod calls;
mod documents;
mod extract;
mod handlers;
mod webhooks;

use std::sync::Arc;

use nuthatch_model::Layout;
use serde::Deserialize;
use toml::Spanned;

pub use documents::{DocumentColumn, DocumentRows, Documents};
pub use handlers::{Annotator, Capabilities};
pub use webhooks::{Since, Webhook};

use crate::manifest::Manifest;
use crate::names::{Names, fit};
use crate::{Derived, Error, Feed, Nest, Package, Param, Recipe, Result, Table, tables};

/// The most entries of each section. Every one of them costs requests or a component.
const MAX_ENTRIES: usize = 200;

/// The most columns that a nest may declare for a table.
const MAX_COLUMNS: usize = 500;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Declared {
    pub extract: extract::Section,
    calls: Vec<calls::Section>,
    handlers: Vec<handlers::Section>,
    ipfs: Vec<documents::Section>,
    webhooks: Vec<webhooks::Section>,
}

impl Declared {
    /// Whether it can have rows in a nest that has no contracts.
    pub fn stands_alone(&self) -> bool {
        self.extract.blocks || !self.calls.is_empty()
    }
}

/// A table that something reads.
#[derive(Clone, Debug)]
pub struct Input {
    pub table: String,
    pub feed: Arc<Feed>,
}

pub(crate) struct Built {
    pub tables: Vec<Table>,
    pub annotators: Vec<Annotator>,
    pub documents: Vec<Documents>,
    pub webhooks: Vec<Webhook>,
}

pub(crate) fn build(package: &Package, manifest: &Manifest) -> Result<Built> {
    let Declared { extract, calls, handlers, ipfs, webhooks } = &manifest.sources;
    let counts =
        [("calls", calls.len()), ("handlers", handlers.len()), ("ipfs", ipfs.len()), ("webhooks", webhooks.len())];
    if let Some((section, _)) = counts.iter().find(|(_, count)| *count > MAX_ENTRIES) {
        let problem = format!("has more than {MAX_ENTRIES} [[{section}]] sections");
        return Err(Error::new(&manifest.file.path, problem, "Split the nest."));
    }
    let (tables, mut names) = (tables::build(package, manifest)?, Names::default());
    for table in &tables {
        names.take(&table.name);
    }
    let mut builder = Builder { package, manifest, names, tables };
    builder.extract(extract)?;
    calls.iter().try_for_each(|section| builder.calls(section))?;
    let annotators = builder.handlers(handlers)?;
    let documents = ipfs.iter().map(|section| builder.documents(section)).collect::<Result<_>>()?;
    let webhooks = builder.webhooks(webhooks)?;
    Ok(Built { tables: builder.tables, annotators, documents, webhooks })
}

impl Nest {
    /// Whether it makes calls, which need the chain's `state_rpc_urls`.
    pub fn needs_state(&self) -> bool {
        self.feeds().any(|feed| feed.makes_calls())
    }

    /// The names that `nuthatch.toml` takes in a mount's schema.
    pub fn table_names(&self) -> Vec<&str> {
        let mut names: Vec<&str> = self.tables.iter().map(|table| table.name.as_str()).collect();
        names.extend(self.annotators.iter().map(|annotator| annotator.name.as_str()));
        for documents in &self.documents {
            names.push(&documents.name);
            names.extend(documents.rows.as_ref().map(|rows| rows.table.as_str()));
        }
        names
    }
}

struct Builder<'a> {
    package: &'a Package,
    manifest: &'a Manifest,
    names: Names,
    tables: Vec<Table>,
}

impl Builder<'_> {
    fn add(&mut self, name: String, comment: String, derived: Derived) {
        let feed = Feed::new(self.manifest.chain_id, self.manifest.timestamps, Recipe::Derived(derived));
        self.tables.push(Table { name, comment, feed, undecoded: None, by_topic: false });
    }

    /// Takes a name that the author chose for a table.
    fn reserve(&mut self, name: &Spanned<String>) -> Result<String> {
        let wanted = fit(&name.get_ref().to_ascii_lowercase());
        if !is_word(name.get_ref(), "_") || wanted.starts_with("offchain__") {
            let remedy = "Use letters, digits and _, and do not begin with offchain__.";
            return Err(self.manifest.error(name, "cannot name a table", remedy));
        }
        if self.names.take(&wanted) != wanted {
            return Err(self.manifest.error(name, "is the name of another table", "Choose another name."));
        }
        Ok(wanted)
    }

    fn table(&self, name: &Spanned<String>) -> Result<Input> {
        self.find(name, "is not an indexed table of the nest", |_| true)
    }

    fn event_table(&self, name: &Spanned<String>) -> Result<Input> {
        self.find(name, "is not an event table of the nest", is_events)
    }

    fn find(&self, name: &Spanned<String>, problem: &str, fits: fn(&Table) -> bool) -> Result<Input> {
        let wanted = fit(&name.get_ref().to_ascii_lowercase());
        match self.tables.iter().find(|table| fits(table) && table.name == wanted) {
            Some(table) => Ok(Input { table: wanted, feed: table.feed.clone() }),
            None => {
                let known: Vec<_> = self.tables.iter().filter(|t| fits(t)).map(|t| t.name.as_str()).take(30).collect();
                Err(self.manifest.error(name, problem, format!("Name one such as: {}.", known.join(", "))))
            }
        }
    }

    /// The position of a field, and its parameter if it is an event's. It answers to the parameter's
    /// exact name first, and else to its column's name. Braces are optional.
    fn field<'i>(&self, input: &'i Input, name: &Spanned<String>) -> Result<(usize, Option<&'i Param>)> {
        let (bare, fields) = (braced(name.get_ref()).unwrap_or(name.get_ref()), &input.feed.layout.fields);
        let params: &[Param] = match &input.feed.recipe {
            Recipe::Decoded(matcher) => &matcher.event.params,
            _ => &[],
        };
        let implicit = Layout::event(input.feed.timestamps).fields.len();
        let by_param = params.iter().position(|param| param.name == bare && !param.is_hashed()).map(|i| implicit + i);
        match by_param.or_else(|| fields.iter().position(|field| field.name.eq_ignore_ascii_case(bare))) {
            Some(field) => Ok((field, field.checked_sub(implicit).and_then(|i| params.get(i)))),
            None => {
                let known: Vec<_> = fields.iter().map(|field| field.name.as_str()).collect();
                let problem = format!("is not a stored column of {}", input.table);
                Err(self.manifest.error(name, problem, format!("Use one of: {}.", known.join(", "))))
            }
        }
    }

    /// The names of a table's declared columns. One that is implicit, or in `taken`, gets `_` appended.
    fn columns(&self, table: &Spanned<String>, declared: &[&Spanned<String>], taken: &[&str]) -> Result<Vec<String>> {
        if !(1..=MAX_COLUMNS).contains(&declared.len()) {
            let problem = format!("needs 1 to {MAX_COLUMNS} columns");
            return Err(self.manifest.error(table, problem, "Write columns = [{ name = \"...\", type = \"...\" }]."));
        }
        let (mut names, mut columns) = (Names::of_columns(), Vec::new());
        for name in taken {
            names.take(name);
        }
        for (i, &name) in declared.iter().enumerate() {
            if !is_word(name.get_ref(), "_") || declared[..i].iter().any(|other| other.get_ref() == name.get_ref()) {
                return Err(self.manifest.error(
                    name,
                    "cannot name a column",
                    "Use letters, digits and _, and each name once.",
                ));
            }
            columns.push(names.take(name.get_ref()));
        }
        Ok(columns)
    }

    /// The given block, or else the lowest at which a contract of the nest starts.
    fn start(&self, given: Option<&Spanned<i64>>) -> Result<i64> {
        let of_contracts = self.manifest.contracts.iter().map(|contract| contract.start_block.as_ref()).min().flatten();
        self.manifest.block(given.or(of_contracts))
    }
}

fn is_events(table: &Table) -> bool {
    matches!(table.feed.recipe, Recipe::Decoded(_))
}

fn is_word(text: &str, punctuation: &str) -> bool {
    (1..=256).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

/// The name in `{name}`.
fn braced(text: &str) -> Option<&str> {
    text.trim().strip_prefix('{')?.strip_suffix('}').map(str::trim)
}
