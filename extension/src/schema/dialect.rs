//! Describes a mount's tables to the translator of DuckDB's dialect, and runs it on a nest's files.

use nuthatch_dialect::{Column, Origin, Relation, Translator};
use nuthatch_model::Type;
use nuthatch_nest::{Nest, Recipe, Table, Text};
use pgrx::pg_sys;

use crate::error::{UNSUPPORTED, error};
use crate::pg;
use crate::scan::lower::type_of;

pub(super) fn translator(nest: &Nest) -> Translator {
    Translator::new(nest.tables.iter().map(relation).collect())
}

fn relation(table: &Table) -> Relation {
    let (columns, recipe) = (&table.feed.layout.columns, &table.feed.recipe);
    let implicit = match recipe {
        Recipe::Children(_) => columns.len(),
        _ => columns.iter().position(|column| column.name == "address").map_or(0, |last| last + 1),
    };
    let describe = |(at, column): (usize, &nuthatch_model::Column)| {
        let is_short = matches!(recipe, Recipe::Decoded(matcher) if matcher.event.params.get(at.wrapping_sub(implicit)).is_some_and(|param| param.bits() == Some(64)));
        let own = Origin::Parameter { has_companions: column.ty == Type::Numeric && !is_short };
        Column { name: column.name.clone(), ty: column.ty, origin: if at < implicit { Origin::Implicit } else { own } }
    };
    Relation { name: table.name.clone(), columns: columns.iter().enumerate().map(describe).collect() }
}

/// A heap table of a mount, such as an entity.
pub(super) fn heap_relation(schema: &str, name: &str) -> Relation {
    // SAFETY: Postgres raises an error if there is no such table.
    let table = unsafe { pgrx::PgRelation::with_lock(pg::relation(schema, name), pg_sys::AccessShareLock as i32) };
    let column = |attribute: pg_sys::FormData_pg_attribute| {
        let otherwise = if attribute.atttypid == pg_sys::VARCHAROID { Type::Text } else { Type::Time };
        Column {
            name: attribute.name().to_owned(),
            ty: type_of(attribute.atttypid).unwrap_or(otherwise),
            origin: Origin::Computed,
        }
    };
    Relation {
        name: name.to_owned(),
        columns: table.tuple_desc().iter().filter(|attribute| !attribute.attisdropped).map(column).collect(),
    }
}

pub(super) fn or_raise<T>(file: &Text, translated: Result<T, nuthatch_dialect::Error>) -> T {
    translated.unwrap_or_else(|cause| error(UNSUPPORTED, format!("{}, {cause}", file.path)).hint(cause.remedy).raise())
}

/// A translation, placed so that its errors name the line of the original.
pub(super) fn placed(file: &Text, line: usize, sql: &str) -> Text {
    Text { path: file.path.clone(), content: "\n".repeat(line.saturating_sub(1)) + sql }
}
