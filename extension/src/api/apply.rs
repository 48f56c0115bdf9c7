//! Brings the database in line with a roost's file.

use nuthatch_nest::roost::{self, Roost};
use nuthatch_nest::{Nest, Package};
use nuthatch_push::Allow;
use pgrx::JsonB;
use pgrx::prelude::*;

use super::migrate::{self, Sources, Step, step};
use super::{chains, mounts, packages};
use crate::catalog::nests::Mount;
use crate::error::{OrRaise, Report, required, warning};
use crate::pg::Snapshot;
use crate::pg::role::Role;
use crate::pg::sql::sql;
use crate::schema::Dependents;

#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx reads the columns from the signature")]
fn apply(
    path: Option<&str>,
    dry_run: Option<bool>,
    allow_breaking: Option<bool>,
    allow: Option<JsonB>,
) -> TableIterator<'static, (name!(action, String), name!(object, String), name!(breaking, bool), name!(detail, String))>
{
    let (roost, caller) = (Roost::read(packages::on_server(required(path, "path"))).or_raise(), Role::current());
    let (is_dry_run, may_break) = (required(dry_run, "dry_run"), required(allow_breaking, "allow_breaking"));
    let allow = mounts::allowed(allow);
    roost.warnings.iter().for_each(|text| warning(text).warn());
    TableIterator::new(migrate::carry_out(is_dry_run, may_break, || {
        for chain in roost.chains.iter().filter(|chain| !chain.rpc_urls.is_empty()) {
            let finality = chain.finality_depth.map(|depth| depth.to_string());
            chains::add(caller, &chain.chain, chain.rpc_urls.clone(), chain.chain_id, finality.as_deref(), None, None);
        }
        let listed = sql!(
            "SELECT tenant, alias FROM nuthatch.mount WHERE roost = $1 AND NOT is_next",
            &*roost.name => |row| [c"tenant", c"alias"].map(|name| row.get::<String>(name))
        );
        let mut plan = Vec::new();
        for [tenant, alias] in listed {
            if !roost
                .mounts
                .iter()
                .any(|mount| mount.tenant.eq_ignore_ascii_case(&tenant) && mount.alias.eq_ignore_ascii_case(&alias))
            {
                let mount = mounts::hold(&tenant, &alias);
                plan.push(step("keep", &mount.schema, true, "the mount is removed"));
                if may_break && !is_dry_run {
                    mounts::remove(&mount, Dependents::Refuse);
                }
            }
        }
        plan.extend(roost.mounts.iter().flat_map(|mount| bring_in_line(&roost.name, mount, caller, &allow)));
        plan
    }))
}

fn bring_in_line(roost: &str, wanted: &roost::Mount, caller: Role, allow: &Allow) -> Vec<Step> {
    let known = wanted.nid.as_deref().filter(|_| !wanted.folder.exists()).and_then(packages::stored);
    let package = known.unwrap_or_else(|| Package::from_directory(&wanted.folder).or_raise());
    let nest = Nest::load(&package).unwrap_or_else(|mut cause| {
        cause.file = wanted.folder.join(&cause.file).display().to_string();
        Report::from(cause).raise()
    });
    let mut mount = Mount::new(&wanted.tenant, &wanted.alias, &nest);
    let plan = if Snapshot::latest(|snapshot| Mount::find(snapshot, &mount.tenant, &mount.alias)).is_some() {
        mount = mounts::hold(&mount.tenant, &mount.alias);
        migrate::stage(&mount, &package, &wanted.exposure, allow)
    } else {
        (mount.exposure, mount.allow) = (wanted.exposure.clone(), allow.clone());
        mounts::ensure_chain(&nest, caller);
        let sources = Sources::of(&nest, None);
        mounts::install(&mount, &mount.schema, &nest, &package);
        nest.tables
            .iter()
            .map(|table| step(sources.table(&table.name).0, &table.name, false, sources.table(&table.name).1))
            .collect()
    };
    sql!("UPDATE nuthatch.mount SET roost = $2 WHERE schema_name = $1", &*mount.schema, roost);
    let qualified = |(action, object, is_breaking, detail): Step| {
        (action, format!("{}.{object}", mount.schema), is_breaking, detail)
    };

    plan.into_iter().map(qualified).collect()
}
