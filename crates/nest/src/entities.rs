//! `entities.toml`, and the `SELECT` of each entity.

use serde::Deserialize;
use toml::Spanned;

use crate::{Dialect, Nest, Package, Result, Text};

pub(crate) const FILE: &str = "entities.toml";

#[derive(Debug)]
pub struct Entity {
    pub name: String,
    pub sql: Text,
    pub dialect: Dialect,
    pub key: Vec<String>,
    pub max_rows: i64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    entities: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: Spanned<String>,
    sql: Option<String>,
    key: Vec<String>,
    max_rows: Option<i64>,
    dialect: Option<Dialect>,
}

pub(crate) fn read(package: &Package, nest: &Nest) -> Result<Vec<Entity>> {
    let Some(file) = package.text(FILE)? else { return Ok(Vec::new()) };
    let mut entities: Vec<Entity> = Vec::new();
    for entry in file.toml::<File>()?.entities {
        let name = entry.name.get_ref().to_ascii_lowercase();
        let refuse =
            |problem: &str, remedy: &str| file.error(entry.name.span(), format!("entity {name:?} {problem}"), remedy);
        if !crate::names::is_plain(&name) {
            return Err(refuse("cannot name a table", "Use up to 63 letters, digits, _ and -."));
        }
        if nest.table_names().contains(&&*name) || entities.iter().any(|other| other.name == name) {
            return Err(refuse("has the name of another table", "Rename it."));
        }
        if entry.key.is_empty() || entry.max_rows.is_some_and(|rows| rows <= 0) {
            return Err(refuse(
                "needs a key, and max_rows above 0",
                "List the columns that tell its rows apart, as key = [\"addr\"].",
            ));
        }
        let path = entry.sql.unwrap_or_else(|| format!("entities/{name}.sql"));
        let sql =
            package.text(&path)?.ok_or_else(|| refuse(&format!("has no file {path:?}"), "Put its SELECT there."))?;
        let (dialect, max_rows) = (entry.dialect.unwrap_or(nest.dialect), entry.max_rows.unwrap_or(i64::MAX));
        entities.push(Entity { name, sql, dialect, key: entry.key, max_rows });
    }
    Ok(entities)
}
