//! Writing a nest for an address, and mounting it.

use nuthatch_lookup::{Chain, ErrorKind, Request, Services, Start};
use nuthatch_model::MAX_BLOCK;
use nuthatch_nest::{Package, recipes};
use nuthatch_rpc::Priority;
use pgrx::JsonB;
use pgrx::prelude::*;

use crate::catalog::chains;
use crate::error::{INVALID, OrRaise, UNDEFINED, UNREACHABLE, error, notice, required};
use crate::pg::role::Role;
use crate::pg::sql::sql;
use crate::pg::thread::Remote;
use crate::settings;

#[pg_extern]
#[allow(clippy::too_many_arguments, reason = "they are the call's arguments in SQL")]
fn init(
    alias: Option<&str>,
    address: Option<&str>,
    chain: Option<&str>,
    abi: Option<JsonB>,
    events: Option<Vec<Option<String>>>,
    start_block: Option<i64>,
    recent_blocks: Option<i64>,
    tenant: Option<&str>,
) -> String {
    let (alias, tenant) =
        (chains::name(required(alias, "alias"), "alias"), chains::name(required(tenant, "tenant"), "tenant"));
    let request = Request {
        alias: alias.clone(),
        address: required(address, "address").to_owned(),
        abi: abi.map(|abi| abi.0),
        events: events.into_iter().flatten().map(|event| required(event, "an event")).collect(),
        start: start(start_block, recent_blocks),
        chains: Role::system().run(None, || candidates(chain)),
        services: Services {
            sourcify_url: settings::text(&settings::SOURCIFY_URL),
            etherscan_url: settings::text(&settings::ETHERSCAN_URL),
            etherscan_key: settings::text(&settings::ETHERSCAN_KEY),
            blockscout_url: settings::text(&settings::BLOCKSCOUT_URL),
        },
    };
    // Balances from part of a history would be wrong, as would WETH's without its deposits.
    let is_whole = request.events.is_empty() && recent_blocks.is_none() && start_block.is_none_or(|block| block == 0);
    // The look-up can be slow, so it ends before the mount makes other admin calls wait.
    let found = Remote::start().run(async move || nuthatch_lookup::discover(request).await);
    let found = found.unwrap_or_else(|cause| {
        let code = match cause.kind {
            ErrorKind::Invalid => INVALID,
            ErrorKind::NotFound => UNDEFINED,
            ErrorKind::Unreachable => UNREACHABLE,
        };
        error(code, cause.message).detail(cause.detail).hint(cause.hint).raise()
    });
    found.notes.into_iter().for_each(notice);
    let mut package = Package::from_files(found.files).or_raise();
    if is_whole {
        package = recipes::add_fitting(package);
    }
    super::mounts::mount_package(&alias, &tenant, None, &package, &nuthatch_push::Allow::default(), None)
}

fn start(start_block: Option<i64>, recent_blocks: Option<i64>) -> Start {
    match (start_block, recent_blocks) {
        (None, None) => Start::Deployment,
        (Some(block), None) if (0..=MAX_BLOCK).contains(&block) => Start::Block(block),
        (Some(block), None) => error(INVALID, format!("{block} is not a block")).hint("Use 0 to 2^42.").raise(),
        (None, Some(blocks)) if blocks > 0 => Start::Recent(blocks),
        (None, Some(_)) => error(INVALID, "recent_blocks must be above 0").raise(),
        (Some(_), Some(_)) => error(INVALID, "cannot use both start_block and recent_blocks").raise(),
    }
}

/// The chain that was chosen, or all. The endpoints for state come first, as they have old state.
fn candidates(chosen: Option<&str>) -> Vec<Chain> {
    let chosen = chosen.map(chains::id);
    let rows: Vec<(i64, String, Vec<String>)> = sql!(
        "SELECT chain_id, name, state_rpc_urls || rpc_urls AS urls FROM nuthatch.chain
        WHERE $1 IS NULL OR chain_id = $1 ORDER BY name",
        chosen => |row| (row.get(c"chain_id"), row.get(c"name"), row.get(c"urls"))
    );
    rows.into_iter()
        .map(|(id, name, urls)| Chain {
            name,
            id,
            client: chains::pool(id, &urls, Vec::new()).client(Priority::History),
        })
        .collect()
}
