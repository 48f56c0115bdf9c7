//! Follows a reference through directories to a file, and joins the file's blocks.
//!
//! Every block here is verified, but its author is not trusted. A block can be linked any number of
//! times, so the limits count each use of it.

use bytes::Bytes;
use futures_util::{StreamExt, stream};

use crate::node::{Link, Node, Part};
use crate::{Cid, Failure, Gateways, Reference};

const MAX_DOCUMENT_BYTES: u64 = 16 << 20;
const MAX_BLOCKS: usize = 4_096;
const MAX_LEVELS: usize = 16;

/// Blocks can hold padding besides content, so their total is limited too.
const MAX_TOTAL_BYTES: usize = 32 << 20;

const BLOCKS_AT_ONCE: usize = 8;

struct Walk<'a> {
    gateways: &'a Gateways,
    blocks: usize,
    bytes: usize,
}

pub(crate) async fn read(gateways: &Gateways, reference: &Reference) -> Result<Vec<u8>, Failure> {
    let mut walk = Walk { gateways, blocks: 0, bytes: 0 };
    let mut cid = reference.cid;
    for name in &reference.path {
        let entry = walk.entry(cid, name).await?;
        cid = entry.ok_or_else(|| Failure::unusable(format!("directory {cid} has no entry {name:?}")))?;
    }
    walk.file(cid).await
}

impl Walk<'_> {
    async fn entry(&mut self, mut cid: Cid, name: &str) -> Result<Option<Cid>, Failure> {
        let (hash, mut used_bits) = (murmur3::murmur3_x64_128_of_slice(name.as_bytes(), 0) as u64, 0_u32);
        loop {
            self.count(1)?;
            let block = self.gateways.directory_block(cid).await?;
            let (bits, links) = match self.node(&cid, block)? {
                Node::Directory(links) if used_bits == 0 => {
                    return links.iter().find(|link| link.name == name.as_bytes()).map(Link::cid).transpose();
                }
                Node::Shard { bits, links } if used_bits + bits <= u64::BITS => (bits, links),
                _ => return Err(Failure::unusable(format!("{cid} is not a directory, so it has no entry {name:?}"))),
            };
            let slot =
                format!("{:0width$X}", (hash << used_bits) >> (u64::BITS - bits), width = bits.div_ceil(4) as usize);
            used_bits += bits;
            let Some(link) = links.iter().find(|link| link.name.starts_with(slot.as_bytes())) else { return Ok(None) };
            // A link named with the slot alone is a deeper shard.
            if link.name.len() > slot.len() {
                return (link.name[slot.len()..] == *name.as_bytes()).then(|| link.cid()).transpose();
            }
            cid = link.cid()?;
        }
    }

    /// Each part is checked against the size that its parent states, so the root's bounds the whole.
    async fn file(&mut self, cid: Cid) -> Result<Vec<u8>, Failure> {
        let root = self.parts(vec![cid]).await?.remove(0);
        if root.size > MAX_DOCUMENT_BYTES {
            let (size, most) = (root.size, MAX_DOCUMENT_BYTES >> 20);
            return Err(Failure::unusable(format!("the document has {size} bytes, and the limit is {most} MiB")));
        }
        let mut content = Vec::new();
        let mut pending = vec![(root, 1)];
        while let Some((part, level)) = pending.pop() {
            content.extend_from_slice(&part.data);
            if level == MAX_LEVELS && !part.links.is_empty() {
                return Err(Failure::unusable(format!("the document has more than {MAX_LEVELS} levels of blocks")));
            }
            // One more than the limit is enough to be refused.
            let cids = part.links.iter().take(MAX_BLOCKS + 1).map(|link| link.0.cid()).collect::<Result<_, _>>()?;
            let children = self.parts(cids).await?;
            if children.iter().zip(&part.links).any(|(child, (_, size))| child.size != *size) {
                return Err(Failure::unusable("the document has sizes that do not add up"));
            }
            pending.extend(children.into_iter().rev().map(|child| (child, level + 1)));
        }
        Ok(content)
    }

    async fn parts(&mut self, cids: Vec<Cid>) -> Result<Vec<Part>, Failure> {
        self.count(cids.len())?;
        let gateways = self.gateways;
        let mut blocks = stream::iter(cids.clone()).map(|cid| gateways.block(cid)).buffered(BLOCKS_AT_ONCE).boxed();
        let mut parts = Vec::new();
        while let Some(block) = blocks.next().await {
            let cid = &cids[parts.len()];
            match self.node(cid, block?)? {
                Node::File(part) => parts.push(part),
                _ => return Err(Failure::unusable(format!("{cid} is a directory, not a file"))),
            }
        }
        Ok(parts)
    }

    fn count(&mut self, blocks: usize) -> Result<(), Failure> {
        self.blocks += blocks;
        if self.blocks > MAX_BLOCKS {
            return Err(Failure::unusable(format!("the document takes more than {MAX_BLOCKS} blocks")));
        }
        Ok(())
    }

    fn node(&mut self, cid: &Cid, block: Bytes) -> Result<Node, Failure> {
        self.bytes += block.len();
        if self.bytes > MAX_TOTAL_BYTES {
            let most = MAX_TOTAL_BYTES >> 20;
            return Err(Failure::unusable(format!("the document's blocks take more than {most} MiB")));
        }
        Node::read(cid, block)
    }
}
