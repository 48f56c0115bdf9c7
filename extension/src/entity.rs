//! Entities: tables that a circuit keeps equal to a `SELECT`.
//!
//! At mount, `query` and `value` lower the analysed `SELECT` to a plan, which is stored as a `definition`. In a
//! cursor's worker, `run` gives each mount's `group` its turn, `running` feeds an entity's circuit from
//! stored rows, and `table` writes what comes out.

mod definition;
mod group;
pub mod guard;
mod query;
pub mod run;
mod running;
mod table;
mod value;

use std::collections::HashMap;

use nuthatch_entity::Plan;
use nuthatch_nest::{Dialect, Entity, Nest};
use pgrx::pg_sys;

use crate::error::{INVALID, error};
use crate::hex::{self, Hex};
use crate::pg::extension::Extension;
use crate::pg::role::Role;
use crate::pg::sql::{ddl, sql};
use crate::pg::{self, quote};
use crate::schema::fence::{self, Fence};
use definition::Definition;

/// Creates a nest's entities, each after those that it reads.
pub fn create(fence: &Fence, nest: &Nest) {
    let mut plans = HashMap::new();
    // The standalone's entities read no others.
    let reads =
        |entity: &Entity| if entity.dialect == Dialect::Postgres { Fence::reads(&entity.sql) } else { Vec::new() };
    let mut waiting: Vec<_> = nest.entities.iter().map(|entity| (entity, reads(entity))).collect();
    while let Some((first, _)) = waiting.first() {
        let is_ready =
            |(_, reads): &(&Entity, Vec<String>)| waiting.iter().all(|(other, _)| !reads.contains(&other.name));
        let Some(next) = waiting.iter().position(is_ready) else {
            let message =
                format!("{}: entity {:?} reads itself, directly or through others", first.sql.path, first.name);
            error(INVALID, message).hint("Give a WITH query a name that no entity has.").raise()
        };
        let entity = waiting.remove(next).0;
        let plan = create_one(fence, nest, entity, &plans);
        plans.insert(entity.name.clone(), plan);
    }
}

fn create_one(fence: &Fence, nest: &Nest, entity: &Entity, plans: &HashMap<String, Plan>) -> Plan {
    let select = fence.entity(&entity.sql, entity.dialect);
    let columns = select.columns();
    let position = |name: &String| {
        let exact = columns.iter().position(|(column, _)| column == name);
        exact.or(columns.iter().position(|(column, _)| column.eq_ignore_ascii_case(name))).unwrap_or_else(|| {
            let known = columns.iter().map(|(name, _)| &**name).collect::<Vec<_>>().join(", ");
            error(
                INVALID,
                format!("entities.toml: the key of {:?} has {name:?}, which is not one of its columns", entity.name),
            )
            .hint(format!("They are: {known}."))
            .raise()
        })
    };
    let key: Vec<_> = entity.key.iter().map(position).collect();
    let mut tracer = hex::fold(select.query);
    let hex: Vec<_> = (1..=columns.len())
        .map(|column| tracer.column(select.query, column as i16).unwrap_or(Hex::Never) as i64)
        .collect();
    let plan = query::lower(select.query, tracer, nest, entity, plans);

    let (table, names) =
        (format!("{}.{}", quote(fence.schema), quote(&entity.name)), key.iter().map(|&at| quote(&columns[at].0)));
    fence::located(&entity.sql, 0, || {
        // Rows are updated far more often than added, and room on the page spares the indexes.
        ddl(&format!("CREATE TABLE {table} WITH (fillfactor = 70) AS {}\nWITH NO DATA", select.text));
        ddl(&format!("ALTER TABLE {table} ADD PRIMARY KEY ({})", names.collect::<Vec<_>>().join(", ")));
    });
    adopt(fence, &entity.name);
    let identities: Vec<_> = plan.sources().map(|source| source.feed.to_string()).collect();
    let hex: Vec<_> =
        columns.iter().zip(hex).filter(|(_, hex)| *hex > 0).map(|((name, _), hex)| format!("{hex}{name}")).collect();
    let definition =
        Definition { plan, columns: columns.into_iter().map(|(name, ty)| (name, ty.to_u32())).collect(), key };
    Role::system().run(None, || {
        sql!(
            "INSERT INTO nuthatch.entity (schema_name, name, definition, max_rows, hex_columns, feeds, definition_format)
            VALUES ($1, $2, $3, $4, $5, ARRAY(SELECT id FROM nuthatch.feed WHERE identity = ANY ($6)), $7)",
            fence.schema,
            &*entity.name,
            definition.to_bytes(),
            entity.max_rows,
            hex,
            identities,
            Definition::FORMAT,
        )
    });
    definition.plan
}

/// Makes a new heap table one of its mount's, which later SQL of the nest may read.
pub fn adopt(fence: &Fence, table: &str) {
    // SAFETY: both objects exist. The table then goes with the extension, as the foreign tables do.
    unsafe {
        let address = |class, object| pg_sys::ObjectAddress { classId: class, objectId: object, objectSubId: 0 };
        let extension = address(pg_sys::ExtensionRelationId, Extension::find().expect("its function is running").oid);
        let relation = address(pg_sys::RelationRelationId, pg::relation(fence.schema, table));
        pg_sys::recordDependencyOn(&relation, &extension, pg_sys::DependencyType::DEPENDENCY_NORMAL);
    }
    fence.learn(table);
}

/// Has entities computed again from nothing: those that are ahead of their tables, and those that
/// read a feed whose rows have been replaced. The entities of a mount move together.
/// Errands and listeners learn of the same changes here.
pub fn reset(replaced_feed: Option<i64>) {
    let mounts = sql!(
        "SELECT DISTINCT schema_name FROM nuthatch.entity e
        JOIN nuthatch.mount USING (schema_name) JOIN nuthatch.nest n USING (nid) JOIN nuthatch.cursor k USING (chain_id)
        WHERE $1 = ANY (e.feeds) OR e.indexed_block
            > least(k.indexed_block, (SELECT min(indexed_block) FROM nuthatch.backfill WHERE feed = ANY (n.feeds)))",
        replaced_feed => |row| row.get::<String>(c"schema_name")
    );
    mounts.iter().for_each(|schema| start_over(schema));
    crate::errand::reset(replaced_feed);
    crate::notify::moved(None);
}

/// Leaves a mount's entities with no rows and no state. A quarantined nest keeps its rows for whoever
/// looks into the fault. So does a table whose trigger fails, until its next rows replace them.
fn start_over(schema: &str) {
    let tables: Vec<String> = sql!(
        "WITH cleared AS (
            UPDATE nuthatch.entity SET indexed_block = NULL, state = DEFAULT, rows = 0 WHERE schema_name = $1 RETURNING *
        )
        SELECT format('%I.%I', schema_name, e.name) AS name FROM cleared e
        JOIN nuthatch.mount USING (schema_name) JOIN nuthatch.nest USING (nid) WHERE fault IS NULL",
        schema => |row| row.get(c"name")
    );
    for table in tables {
        let _ = pg::attempt(|| Role::owner().run(None, || ddl(&format!("DELETE FROM {table}"))));
    }
}
