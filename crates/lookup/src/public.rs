//! Services that anyone may use, for when an operator names none.

pub const SOURCIFY_URL: &std::ffi::CStr = c"https://sourcify.dev/server";
pub const ETHERSCAN_URL: &std::ffi::CStr = c"https://api.etherscan.io/v2/api";
pub const BLOCKSCOUT_URL: &std::ffi::CStr = c"https://{instance}.blockscout.com";

/// A keyless endpoint of a built-in chain. It is the chain's own where that serves logs.
pub fn public_endpoint(chain_id: i64) -> Option<&'static str> {
    Some(match chain_id {
        1 => "https://eth.drpc.org",
        10 => "https://mainnet.optimism.io",
        56 => "https://bsc.drpc.org",
        100 => "https://rpc.gnosischain.com",
        137 => "https://polygon.drpc.org",
        143 => "https://rpc.monad.xyz",
        4663 => "https://rpc.mainnet.chain.robinhood.com",
        8453 => "https://mainnet.base.org",
        42161 => "https://arb1.arbitrum.io/rpc",
        _ => return None,
    })
}

pub(crate) fn blockscout_instance(chain_id: i64) -> Option<&'static str> {
    Some(match chain_id {
        1 => "eth",
        10 => "optimism",
        100 => "gnosis",
        137 => "polygon",
        4663 => "robinhoodchain",
        8453 => "base",
        42161 => "arbitrum",
        _ => return None,
    })
}
