//! Gives mounts back to their owner after a restore that lacked the roles or ignored owners.

use super::objects::{Kind, Object};
use crate::catalog::nests::{self, Mount};
use crate::pg::quote;
use crate::pg::sql::{ddl, sql};

pub fn mend_owners() {
    let misowned = sql!(
        "SELECT m.* FROM nuthatch.mount m JOIN pg_namespace ON nspname = schema_name WHERE nspowner <> 'nuthatch_owner'::regrole"
        => Mount::read
    );
    for mount in misowned {
        let Ok(nest) = nests::load(&mount.nid) else { continue };
        // Users may have put objects of their own in the schema, so the nest is asked which are its.
        let objects = super::inspect_copy(&mount, &nest, Object::all);
        ddl(&format!("ALTER SCHEMA {} OWNER TO nuthatch_owner", quote(&mount.schema)));
        for object in objects {
            let keyword = if object.kind == Kind::Function { "FUNCTION" } else { "TABLE IF EXISTS" };
            ddl(&format!("ALTER {keyword} {} OWNER TO nuthatch_owner", object.path(&mount.schema)));
        }
    }
}
