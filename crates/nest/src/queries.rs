//! Named queries, from `queries.toml` or a roost's file, and what a mount lets its readers run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Error, Package, Result, Text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Query {
    pub name: String,
    sql: String,
    #[serde(default)]
    params: BTreeMap<String, Parameter>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Parameter {
    Int,
    Address,
}

/// What `nuthatch_reader` may do with a mount.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Exposure {
    #[default]
    Open,
    Deny,
    Allowlist(Vec<Query>),
}

/// A query as a function.
pub struct NamedQuery {
    pub name: String,
    /// In the order that the SQL first uses them, which is how it numbers them.
    pub params: Vec<(String, Parameter)>,
    pub sql: Text,
    pub is_exposed: bool,
}

pub(crate) fn read(package: &Package) -> Result<Option<Vec<Query>>> {
    #[derive(Deserialize)]
    struct File {
        #[serde(default)]
        queries: Vec<Query>,
    }
    package.text("queries.toml")?.map(|file| Ok(file.toml::<File>()?.queries)).transpose()
}

impl Exposure {
    /// The functions of a mount whose nest has `own` queries. Those, if any, are the most it may expose.
    pub fn functions(&self, own: Option<&[Query]>) -> Result<Vec<NamedQuery>> {
        let listed = if let Self::Allowlist(listed) = self { &listed[..] } else { &[] };
        if let Some(extra) = own.and_then(|own| listed.iter().find(|query| !own.contains(query))) {
            let problem = format!("does not have the query {:?} as the mount lists it", extra.name);
            return Err(Error::new("queries.toml", problem, "List only the nest's own queries, unaltered."));
        }
        let file = if own.is_some() { "queries.toml" } else { "mounts.toml" };
        let mut functions: Vec<NamedQuery> = Vec::new();
        for query in own.unwrap_or(listed) {
            let function = query.function(file, *self == Self::Open || listed.contains(query))?;
            if functions.iter().any(|other| other.name == function.name) {
                return Err(Error::new(&function.sql.path, "is declared twice", "Rename one of the two."));
            }
            functions.push(function);
        }
        Ok(functions)
    }
}

impl Query {
    fn function(&self, file: &str, is_exposed: bool) -> Result<NamedQuery> {
        let path = format!("{file}, query {:?}", self.name);
        if let Some(name) = self.params.keys().chain([&self.name]).find(|name| !crate::names::is_plain(name)) {
            return Err(Error::new(&path, format!("{name:?} is not a name"), "Use up to 63 letters, digits, _ and -."));
        }
        let mut holes: Vec<_> =
            self.params.iter().map(|(name, ty)| (self.sql.find(&format!("{{{name}}}")), name, *ty)).collect();
        holes.sort_by_key(|hole| hole.0);
        let mut sql = self.sql.clone();
        for (number, (at, name, _)) in (1..).zip(&holes) {
            if at.is_none() {
                return Err(Error::new(&path, format!("does not use {{{name}}}"), "Use the parameter, or remove it."));
            }
            sql = sql
                .replace(&format!("'{{{name}}}'"), &format!("${number}"))
                .replace(&format!("{{{name}}}"), &format!("${number}"));
        }
        let plain = |name: &str| name.to_ascii_lowercase().replace('-', "_");
        let params = holes.into_iter().map(|(_, name, ty)| (plain(name), ty)).collect();
        Ok(NamedQuery { name: plain(&self.name), params, sql: Text::decode(&path, sql.as_bytes())?, is_exposed })
    }
}
