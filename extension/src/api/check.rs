//! Runs a nest's `checks/`, and compares their rows with those in `checks/expected/`.

use std::path::Path;

use nuthatch_nest::{Nest, Package, Text};
use pgrx::prelude::*;
use serde_json::Value;

use crate::catalog::nests::Mount;
use crate::error::{CORRUPTED, OrRaise, error, required};
use crate::pg::{self, role::Role, sql};
use crate::schema::fence::Fence;

#[pg_extern]
fn check(
    alias: Option<&str>,
    tenant: Option<&str>,
) -> TableIterator<'static, (name!(name, String), name!(passed, bool), name!(detail, Option<String>))> {
    let mount = Mount::get(required(tenant, "tenant"), required(alias, "alias"));
    let package =
        super::packages::stored(&mount.nid).unwrap_or_else(|| error(CORRUPTED, "the nest's files are missing").raise());
    let nest = Nest::load(&package).or_raise();
    let mut results: Vec<_> =
        nest.warnings.iter().map(|text| ("nuthatch.toml".to_owned(), false, Some(text.clone()))).collect();
    Role::owner().run(Some(&mount.schema), || {
        let fence = Fence::of_mounted(&mount.schema, &nest);
        for file in package.folder("checks", "sql").or_raise() {
            let name = Path::new(&file.path).file_stem().unwrap_or_default().to_string_lossy().into_owned();
            let problem = pg::attempt(|| difference(&fence, &package, &name, &file))
                .unwrap_or_else(|failure| Some(failure.to_string()));
            results.push((name, problem.is_none(), problem));
        }
    });
    TableIterator::new(results)
}

fn difference(fence: &Fence, package: &Package, name: &str, file: &Text) -> Option<String> {
    let path = format!("checks/expected/{name}.json");
    let Some(answer) = package.text(&path).or_raise() else { return Some(format!("{path} is missing")) };
    let expected: Vec<Value> = match serde_json::from_str(&answer.content) {
        Ok(rows) => rows,
        Err(cause) => return Some(format!("{path} is not an array of rows: {cause}")),
    };
    let select = fence.query(file, &[]).text;
    let query =
        format!("SELECT to_json(checked)::text AS row FROM ({select}\n) AS checked LIMIT {}", expected.len() + 1);
    let (_, found) =
        sql::run_once(&query, |row| serde_json::from_str(&row.get::<String>(c"row")).unwrap_or(Value::Null));
    let show = |row: Option<&Value>| row.map_or("absent".to_owned(), Value::to_string);
    let at = (0..=expected.len()).find(|&at| found.get(at).map(plain) != expected.get(at).map(plain))?;
    Some(format!("row {} is {}, and {path} has {}", at + 1, show(found.get(at)), show(expected.get(at))))
}

/// A number may be written as a string, and a column's name in any case.
fn plain(value: &Value) -> Value {
    match value {
        Value::Object(fields) => fields.iter().map(|(name, value)| (name.to_lowercase(), plain(value))).collect(),
        Value::Number(number) => {
            let text = number.to_string();
            nuthatch_query::Decimal::parse(&text).map_or(text, |exact| exact.trimmed().to_string()).into()
        }
        Value::Bool(value) => value.to_string().into(),
        other => other.clone(),
    }
}
