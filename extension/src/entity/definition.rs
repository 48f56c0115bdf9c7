//! An entity's compiled plan as it is stored. One that cannot be read is compiled again from its nest's SQL.

use nuthatch_entity::Plan;
use serde::{Deserialize, Serialize};

use super::start_over;
use crate::catalog::nests::{self, Mount};
use crate::error::{CORRUPTED, error};
use crate::pg::sql::sql;
use crate::pg::{self, Row};
use crate::schema;

/// All that decides an entity's rows. Two with the same format and bytes are the same entity.
#[derive(Serialize, Deserialize)]
pub(super) struct Definition {
    pub plan: Plan,
    /// Each name, and the OID of its type, which is built in.
    pub columns: Vec<(String, u32)>,
    pub key: Vec<usize>,
}

impl Definition {
    /// Stored beside each definition. It changes with the encoding or the meaning of any type in a plan.
    pub const FORMAT: i64 = 1;

    /// From a row of `entity`. `None` if it has another format or is damaged.
    pub fn read(row: &Row) -> Option<Self> {
        let is_current = row.get::<i64>(c"definition_format") == Self::FORMAT;
        is_current.then(|| postcard::from_bytes(&row.get::<Vec<u8>>(c"definition")).ok()).flatten()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_vec(self).expect("a plan can be written to memory")
    }
}

/// Compiles again the entities of each mount of `chain` that has a definition which cannot be read.
/// The caller holds the cursor's row.
pub(super) fn recompile_unreadable(chain: i64) {
    let entities = sql!(
        "SELECT m.*, definition, definition_format, fault IS NOT NULL AS is_quarantined
        FROM nuthatch.entity JOIN nuthatch.mount m USING (schema_name) JOIN nuthatch.nest USING (nid)
        WHERE chain_id = $1 ORDER BY schema_name",
        chain => |row| Definition::read(row).is_none().then(|| (Mount::read(row), row.get::<bool>(c"is_quarantined")))
    );
    let mut mounts: Vec<_> = entities.into_iter().flatten().collect();
    mounts.dedup_by(|(a, _), (b, _)| a.schema == b.schema);
    for (mount, is_quarantined) in mounts {
        let Err(failure) = pg::attempt(|| recompile(&mount)) else { continue };
        if !is_quarantined {
            nests::quarantine(&mount.nid, &format!("could not compile its entities again: {failure}"));
        }
        // Without a plan, a reorg cannot be retracted from their tables.
        start_over(&mount.schema);
    }
}

/// The tables keep their rows, since the SQL is the same. The new state name discards the checkpoints.
fn recompile(mount: &Mount) {
    let nest = nests::load(&mount.nid).unwrap_or_else(|cause| error(CORRUPTED, cause).raise());
    let compiled = schema::inspect_copy(mount, &nest, |copy| {
        sql!("SELECT * FROM nuthatch.entity WHERE schema_name = $1", copy => |row| {
            let (name, definition): (String, Vec<u8>) = (row.get(c"name"), row.get(c"definition"));
            (name, definition, row.get::<Vec<i64>>(c"feeds"), row.get::<Vec<String>>(c"hex_columns"))
        })
    });
    for (name, definition, feeds, hex_columns) in compiled {
        sql!(
            "UPDATE nuthatch.entity SET definition = $3, definition_format = $4, feeds = $5, hex_columns = $6, state = DEFAULT
            WHERE schema_name = $1 AND name = $2",
            &*mount.schema,
            name,
            definition,
            Definition::FORMAT,
            feeds,
            hex_columns,
        );
    }
}
