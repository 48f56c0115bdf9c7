//! Turns an authored package into a nest: its tables, the feeds behind them, and its identities.
//!
//! A package is untrusted. Nothing here touches a network or a database.

mod abi;
mod bundle;
mod derived;
mod entities;
mod error;
mod feed;
mod identity;
mod manifest;
pub mod names;
mod package;
mod queries;
pub mod recipes;
pub mod roost;
mod semantic;
mod sources;
mod tables;

use std::sync::Arc;

use nuthatch_model::{DataId, Identity, Nid, RegistryHash};

pub use abi::{Event, Function, Param};
pub use derived::{Argument, Callee, Calls, Component, Derived, Trigger};
pub use entities::Entity;
pub use error::{Error, Result};
pub use feed::{Emitter, Feed, Matcher, Recipe, Rival, Rule, Source};
pub use package::{Package, Text};
pub use queries::{Exposure, NamedQuery, Parameter, Query};
pub use semantic::Semantic;
pub use sources::{Annotator, Capabilities, DocumentColumn, DocumentRows, Documents, Input, Since, Webhook};

use manifest::Manifest;

#[derive(Debug)]
pub struct Nest {
    pub nid: Nid,
    pub registry: RegistryHash,
    pub data_id: DataId,
    pub name: String,
    pub chain: String,
    pub chain_id: i64,
    pub rpc_urls: Vec<String>,
    pub dialect: Dialect,
    pub tables: Vec<Table>,
    pub annotators: Vec<Annotator>,
    pub documents: Vec<Documents>,
    pub webhooks: Vec<Webhook>,
    /// The files of `views/`, in the order they are installed.
    pub views: Vec<Text>,
    pub entities: Vec<Entity>,
    /// Those of `queries.toml`, if there is one.
    pub queries: Option<Vec<Query>>,
    pub semantic: Semantic,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    Postgres,
    Duckdb,
}

#[derive(Debug)]
pub struct Table {
    pub name: String,
    pub comment: String,
    pub feed: Arc<Feed>,
    /// Where an event table's undecodable logs go.
    pub undecoded: Option<Arc<Feed>>,
    /// Its template asks for logs to be fetched by topic from the first child on.
    pub by_topic: bool,
}

impl Nest {
    pub fn load(package: &Package) -> Result<Self> {
        let manifest = Manifest::read(package)?;
        let sources::Built { tables, annotators, documents, webhooks } = sources::build(package, &manifest)?;

        let mut registry = Identity::new("registry");
        for table in &tables {
            registry.bytes(&table.name).set(table.feeds().map(|feed| feed.id.0));
        }
        let registry = RegistryHash(registry.finish());
        let feeds = tables.iter().flat_map(Table::feeds).map(|feed| feed.id.0);
        let mut nid = Identity::new("nest");
        nid.bytes(registry.0);
        for (path, content) in package.files() {
            nid.bytes(path).bytes(Identity::new("file").bytes(content).finish());
        }

        let mut nest = Self {
            nid: Nid(nid.finish()),
            registry,
            data_id: DataId(Identity::new("dataset").set(feeds).finish()),
            name: manifest.name,
            chain: manifest.chain,
            chain_id: manifest.chain_id,
            rpc_urls: manifest.rpc_urls,
            dialect: manifest.dialect,
            entities: Vec::new(),
            tables,
            annotators,
            documents,
            webhooks,
            views: package.folder("views", "sql")?,
            queries: queries::read(package)?,
            semantic: Semantic::read(package)?,
            warnings: manifest.warnings,
        };
        nest.entities = entities::read(package, &nest)?;
        Ok(nest)
    }

    pub fn feeds(&self) -> impl Iterator<Item = &Arc<Feed>> {
        self.tables.iter().flat_map(Table::feeds)
    }
}

impl Table {
    pub fn feeds(&self) -> impl Iterator<Item = &Arc<Feed>> {
        std::iter::once(&self.feed).chain(&self.undecoded)
    }
}

#[cfg(test)]
mod tests;
