//! Who may read a mount's objects. A migration changes only what it must, since users grant and revoke too.

use nuthatch_nest::{Exposure, NamedQuery};

use super::objects::{Kind, Object};
use crate::pg::role::Role;
use crate::pg::sql::{ddl, sql};
use crate::pg::{self, quote};

/// Gives new objects to the admins, and to the readers if they are exposed.
pub(super) fn begin(schema: &str, objects: &[&Object], exposure: &Exposure, functions: &[NamedQuery]) {
    ddl(&format!("GRANT USAGE ON SCHEMA {} TO nuthatch_admin WITH GRANT OPTION", quote(schema)));
    ddl(&format!("GRANT USAGE ON SCHEMA {} TO nuthatch_reader", quote(schema)));
    change(schema, objects, "REVOKE", "FROM PUBLIC");
    change(schema, objects, "GRANT", "TO nuthatch_admin WITH GRANT OPTION");
    expose(schema, objects, exposure, functions);
}

pub(super) fn expose(schema: &str, objects: &[&Object], exposure: &Exposure, functions: &[NamedQuery]) {
    let (exposed, hidden): (Vec<_>, Vec<_>) = objects.iter().partition(|object| match object.kind {
        Kind::Function => functions.iter().any(|function| function.name == object.name && function.is_exposed),
        _ => *exposure == Exposure::Open,
    });
    change(schema, &exposed, "GRANT", "TO nuthatch_reader");
    change(schema, &hidden, "REVOKE", "FROM nuthatch_reader");
}

fn change(schema: &str, objects: &[&Object], verb: &str, grantee: &str) {
    for (privilege, is_function) in [("SELECT ON", false), ("EXECUTE ON FUNCTION", true)] {
        let own = objects.iter().filter(|object| (object.kind == Kind::Function) == is_function);
        let paths: Vec<_> = own.map(|object| object.path(schema)).collect();
        if !paths.is_empty() {
            ddl(&format!("{verb} {privilege} {} {grantee}", paths.join(", ")));
        }
    }
}

/// The grants on an object that is about to be dropped and made again: each grantor and statement.
pub(super) struct Saved(Vec<(i64, String)>);

impl Saved {
    pub fn of(schema: &str, object: &Object) -> Self {
        Self(sql!(
            "SELECT grantor::bigint, format('GRANT %s%s ON %s %s TO %s%s', privilege_type, columns, word, $2,
                CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END) AS statement
            FROM pg_namespace n, LATERAL (
                SELECT 'FUNCTION', '', proacl FROM pg_proc WHERE (pronamespace, proname) = (n.oid, $3) AND $4
                UNION ALL SELECT 'TABLE', '', relacl FROM pg_class WHERE (relnamespace, relname) = (n.oid, $3) AND NOT $4
                UNION ALL SELECT 'TABLE', format(' (%I)', attname), attacl FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
                WHERE (relnamespace, relname) = (n.oid, $3) AND NOT $4
            ) AS o (word, columns, acl), aclexplode(acl)
            WHERE nspname = $1 AND grantee <> nspowner AND privilege_type IN ('SELECT', 'EXECUTE')",
            schema, object.path(schema), &*object.name, object.kind == Kind::Function => |row| (row.get(c"grantor"), row.get(c"statement"))
        ))
    }

    /// Each is granted by whoever granted it before, who can then revoke it. One on a column that is gone is left out.
    pub fn restore(self, schema: &str, object: &Object) {
        change(schema, &[object], "REVOKE", "FROM PUBLIC, nuthatch_reader");
        for (grantor, statement) in self.0 {
            let _ = pg::attempt(|| Role::with_oid(grantor as u32).run(None, || ddl(&statement)));
        }
    }
}
