//! What a verified block means in UnixFS.

use bytes::Bytes;
use prost::Message;

use crate::{Cid, Failure, RAW, read_cid};

const MURMUR3_X64_64: u64 = 0x22;

pub(crate) enum Node {
    File(Part),
    Directory(Vec<Link>),
    /// One level of a sharded directory, which takes `bits` of a name's hash.
    Shard {
        bits: u32,
        links: Vec<Link>,
    },
}

/// A stretch of a file: its own bytes, then those of each link.
pub(crate) struct Part {
    pub data: Bytes,
    /// Each with the size that its stretch must have.
    pub links: Vec<(Link, u64)>,
    pub size: u64,
}

#[derive(Message)]
struct DagPb {
    #[prost(bytes = "bytes", tag = "1")]
    data: Bytes,
    #[prost(message, repeated, tag = "2")]
    links: Vec<Link>,
}

#[derive(Message)]
pub(crate) struct Link {
    #[prost(bytes = "bytes", tag = "1")]
    hash: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub name: Bytes,
}

#[derive(Message)]
struct UnixFs {
    #[prost(uint64, optional, tag = "1")]
    kind: Option<u64>,
    #[prost(bytes = "bytes", tag = "2")]
    data: Bytes,
    #[prost(uint64, optional, tag = "3")]
    file_size: Option<u64>,
    #[prost(uint64, repeated, packed = "false", tag = "4")]
    block_sizes: Vec<u64>,
    #[prost(uint64, tag = "5")]
    hash_type: u64,
    #[prost(uint64, tag = "6")]
    fanout: u64,
}

impl Node {
    /// The codec must be raw or dag-pb.
    pub fn read(cid: &Cid, block: Bytes) -> Result<Self, Failure> {
        if cid.codec() == RAW {
            return Ok(Self::File(Part { size: block.len() as u64, data: block, links: Vec::new() }));
        }
        let invalid = |problem: &str| Failure::unusable(format!("block {cid} {problem}"));
        let DagPb { data, links } = DagPb::decode(block).map_err(|_| invalid("is not dag-pb"))?;
        let node = UnixFs::decode(data).map_err(|_| invalid("is not UnixFS"))?;
        match node.kind {
            Some(0 | 2) => {
                let size = node.block_sizes.iter().try_fold(node.data.len() as u64, |sum, &size| sum.checked_add(size));
                let size = size
                    .filter(|&size| links.len() == node.block_sizes.len() && node.file_size.unwrap_or(size) == size)
                    .ok_or_else(|| invalid("has sizes that do not add up"))?;
                Ok(Self::File(Part { data: node.data, links: links.into_iter().zip(node.block_sizes).collect(), size }))
            }
            Some(1) => Ok(Self::Directory(links)),
            Some(5) if node.hash_type == MURMUR3_X64_64 && (3..=10).any(|bits| node.fanout == 1 << bits) => {
                Ok(Self::Shard { bits: node.fanout.ilog2(), links })
            }
            Some(4) => Err(invalid("is a symbolic link, which is not followed")),
            _ => Err(invalid("is not a UnixFS file or directory")),
        }
    }
}

impl Link {
    pub fn cid(&self) -> Result<Cid, Failure> {
        read_cid(&self.hash).ok_or_else(|| Failure::unusable("a block has a link that is not a CID"))
    }
}
