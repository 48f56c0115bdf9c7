//! `semantic.toml`: what a nest's tables, views and columns mean.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::{Package, Result};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Semantic {
    nest: Description,
    table: BTreeMap<String, Description>,
    view: BTreeMap<String, Description>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Description {
    description: Option<String>,
    grain: Option<String>,
    columns: BTreeMap<String, String>,
}

impl Semantic {
    pub(crate) fn read(package: &Package) -> Result<Self> {
        package.text("semantic.toml")?.map_or(Ok(Self::default()), |file| file.toml())
    }

    pub fn of_nest(&self) -> Option<&str> {
        self.nest.description.as_deref()
    }

    /// The sentences about a table, a view or an entity.
    pub fn of_relation(&self, name: &str) -> Vec<String> {
        let sentences = |found: &Description| {
            [found.description.clone(), found.grain.as_ref().map(|grain| format!("Grain: {grain}"))]
        };
        self.find(name).into_iter().flat_map(sentences).flatten().collect()
    }

    pub fn of_column(&self, relation: &str, column: &str) -> Option<&str> {
        let mut columns = self.find(relation)?.columns.iter();
        columns.find(|(name, _)| name.eq_ignore_ascii_case(column)).map(|(_, text)| text.as_str())
    }

    fn find(&self, relation: &str) -> Option<&Description> {
        let is_named = |name: &str| crate::names::fit(&name.to_ascii_lowercase()).eq_ignore_ascii_case(relation);
        self.table.iter().chain(&self.view).find(|(name, _)| is_named(name)).map(|(_, found)| found)
    }
}
