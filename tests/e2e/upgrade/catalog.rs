//! The upgrade scripts against the install script.

use super::*;

#[test]
fn an_updated_catalog_equals_a_new_one() {
    let cluster = Cluster::start("");
    let mut db = cluster.db();
    let expected = describe_catalog(&cluster, &mut db);
    for version in Release::list_versions() {
        db.run("DROP EXTENSION nuthatch; DROP SCHEMA nuthatch");
        Release::unpack(&cluster, &version).create_extension(&mut db);
        assert_ne!(describe_catalog(&cluster, &mut db), expected);
        db.run(UPDATE);
        assert_same(&describe_catalog(&cluster, &mut db), &expected);
    }
}

/// Each member of the extension with its comment and privileges, the rows that it starts with, and the
/// relations that dumps include. Only a dump for `pg_upgrade` lists members, and it also has OIDs and the
/// values for rows that are older than a column.
fn describe_catalog(cluster: &Cluster, db: &mut Db) -> Vec<String> {
    let dump = cluster.run("pg_dump", &["--binary-upgrade", "--schema-only"]);
    let volatile =
        ["binary_upgrade_set_", "binary_upgrade_create_empty_extension", "relfrozenxid", "WHERE oid =", "restrict "];
    let is_stable =
        |line: &&str| !line.is_empty() && !line.starts_with("--") && !volatile.iter().any(|word| line.contains(word));
    let mut lines: Vec<_> = dump.lines().filter(is_stable).map(str::to_owned).collect();
    lines.extend(db.rows(
        "SELECT extversion, relation::regclass::text, filter FROM pg_extension, unnest(extconfig, extcondition) AS dumped (relation, filter)
        WHERE extname = 'nuthatch' ORDER BY 2",
    ));
    lines.extend(db.rows(
        "SELECT relname, table_to_xml(oid, true, true, '') FROM pg_class
        WHERE relnamespace = 'nuthatch'::regnamespace AND relkind = 'r' ORDER BY 1",
    ));
    lines
}
