//! The schema that shows a mount: its tables, entities, views and functions, and who may read them.

mod dialect;
pub mod fence;
mod grants;
pub mod objects;
pub mod restore;
pub mod switch;

use nuthatch_nest::{Exposure, NamedQuery, Nest, Parameter};
use pgrx::{PgSqlErrorCode, pg_sys};

use crate::catalog::nests::Mount;
use crate::error::{OrRaise, error, on_error};
use crate::pg::role::Role;
use crate::pg::sql::{ddl, sql};
use crate::pg::{self, literal, quote};
use fence::Fence;
use objects::{Kind, Object};

/// `known_as` is the schema that the nest's SQL may name, which for a migration is the one it replaces.
pub fn create(name: &str, known_as: &str, nest: &Nest, exposure: &Exposure) {
    let schema = quote(name);
    // DROP EXTENSION leaves a mount's schema behind, without its foreign tables, and that may be taken over.
    let is_left_over = sql!(
        "SELECT nspowner = 'nuthatch_owner'::regrole AND NOT EXISTS (SELECT FROM nuthatch.mount WHERE schema_name = $1)
            AND NOT EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND (relkind = 'f' OR relowner <> nspowner)) AS is_left_over
        FROM pg_namespace n WHERE nspname = $1",
        name => |row| row.get::<bool>(c"is_left_over")
    );
    match is_left_over[..] {
        [true] => remove(name, Dependents::Refuse),
        [false] => error(PgSqlErrorCode::ERRCODE_DUPLICATE_SCHEMA, format!("schema {name:?} already exists"))
            .hint("Choose another alias, or name a schema with schema => '...'.")
            .raise(),
        _ => {}
    }
    ddl(&format!("CREATE SCHEMA {schema} AUTHORIZATION nuthatch_owner"));
    for table in &nest.tables {
        sql!(
            "INSERT INTO nuthatch.mount_table SELECT $1, $2, $3, id, (SELECT id FROM nuthatch.feed WHERE identity = $5)
            FROM nuthatch.feed WHERE identity = $4",
            name,
            &*table.name,
            nest.nid.to_string(),
            table.feed.id.to_string(),
            table.undecoded.as_ref().map(|feed| feed.id.to_string()),
        );
    }
    let functions = exposure.functions(nest.queries.as_deref()).or_raise();
    Role::owner().run(Some(name), || {
        for table in &nest.tables {
            let columns =
                table.feed.layout.columns.iter().map(|column| format!("{} {}", quote(&column.name), column.ty.sql()));
            let columns = columns.collect::<Vec<_>>().join(", ");
            ddl(&format!("CREATE FOREIGN TABLE {schema}.{} ({columns}) SERVER nuthatch", quote(&table.name)));
        }
        let fence = Fence::new(name, known_as, nest);
        crate::errand::create(&fence, nest);
        crate::entity::create(&fence, nest);
        nest.views.iter().for_each(|file| fence.install(file));
        functions.iter().for_each(|function| create_function(&fence, function));
        let objects = Object::all(name);
        describe(name, nest, &objects);
        grants::begin(name, &Vec::from_iter(&objects), exposure, &functions);
    });
}

/// Creates the schema of `mount` again under a temporary name, passes that name to `inspect`, and rolls back.
pub fn inspect_copy<T>(mount: &Mount, nest: &Nest, inspect: impl FnOnce(&str) -> T) -> T {
    let live_schema = Mount::get(&mount.tenant, &mount.alias).schema;
    let name = format!("nuthatch_copy_{}", std::process::id());
    pg::rehearse(|| {
        create(&name, &live_schema, nest, &mount.exposure);
        inspect(&name)
    })
}

fn create_function(fence: &Fence, function: &NamedQuery) {
    let types =
        function.params.iter().map(|(_, ty)| if *ty == Parameter::Int { pg_sys::INT8OID } else { pg_sys::TEXTOID });
    let select = fence.query(&function.sql, &types.clone().collect::<Vec<_>>());
    let declared = |(name, ty): (&str, pg_sys::Oid)| format!("{} {}", quote(name), pg::type_name(ty));
    let params: Vec<_> = function.params.iter().map(|(name, _)| &**name).zip(types).map(declared).collect();
    let results: Vec<_> = select.columns().iter().map(|(name, ty)| declared((name, *ty))).collect();
    let signature = format!("({}) RETURNS TABLE({})", params.join(", "), results.join(", "));
    fence::located(&function.sql, 0, || {
        ddl(&objects::function(fence.schema, &function.name, &signature, &select.text))
    });
}

/// Comments on everything that has a description.
fn describe(schema: &str, nest: &Nest, objects: &[Object]) {
    let tables = nest.tables.iter().map(|table| (&table.name, table.comment.clone()));
    let entities =
        nest.entities.iter().map(|entity| (&entity.name, format!("Kept equal to: {}", entity.sql.content.trim())));
    let events: std::collections::HashMap<_, _> = tables.chain(entities).collect();
    for bare in objects.iter().filter(|object| object.kind != Kind::Function) {
        let (mut object, name) = (bare.clone(), &bare.name);
        let sentences = nest.semantic.of_relation(name).into_iter().chain(events.get(name).cloned());
        object.comment = sentences.collect::<Vec<_>>().join("\n");
        for column in &mut object.columns {
            let implicit = IMPLICIT
                .iter()
                .find(|(known, _)| *known == column.name && object.kind == Kind::Table)
                .map(|(_, text)| *text);
            column.comment = nest.semantic.of_column(name, &column.name).or(implicit).unwrap_or("").to_owned();
        }
        object.comment_on(schema, bare);
    }
    ddl(&format!("COMMENT ON SCHEMA {} IS {}", quote(schema), literal(nest.semantic.of_nest().unwrap_or(""))));
}

const IMPLICIT: [(&str, &str); 9] = [
    ("block_number", "The height of the block"),
    ("block_hash", "The hash of the block"),
    ("block_time", "The time of the block"),
    ("tx_hash", "The hash of the transaction"),
    ("tx_index", "The transaction's position in its block"),
    ("log_index", "The log's position in its block"),
    ("block_timestamp", "The time of the block, in Unix seconds"),
    ("_seq", "Orders the rows of a chain: block_number * 2^20 + log_index"),
    ("address", "The contract"),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Dependents {
    Refuse,
    Drop,
}

pub fn remove(name: &str, dependents: Dependents) {
    let behaviour = if dependents == Dependents::Drop { "CASCADE" } else { "RESTRICT" };
    let objects = Object::all(name);
    let of_kind = |kind: Kind| {
        let own: Vec<_> = objects.iter().filter(|object| object.kind == kind).map(|object| object.path(name)).collect();
        (!own.is_empty()).then(|| format!("{} {}", kind.keyword(), own.join(", ")))
    };
    let lists = Kind::ALL.into_iter().rev().filter_map(of_kind).chain([format!("SCHEMA IF EXISTS {}", quote(name))]);
    on_error(
        || lists.for_each(|objects| ddl(&format!("DROP {objects} {behaviour}"))),
        |report| {
            (report.sql_error_code() == PgSqlErrorCode::ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST).then(|| {
                error(report.sql_error_code(), format!("cannot unmount {name:?} because other objects depend on it"))
                    .detail(report.detail().unwrap_or(""))
                    .hint("Use cascade => true to drop them too.")
            })
        },
    );
    crate::errand::remove(name);
    sql!(
        "WITH tables AS (DELETE FROM nuthatch.mount_table WHERE schema_name = $1),
            announced AS (DELETE FROM nuthatch.announced WHERE schema_name = $1),
            entities AS (DELETE FROM nuthatch.entity WHERE schema_name = $1)
        DELETE FROM nuthatch.mount WHERE schema_name = $1",
        name
    );
}
