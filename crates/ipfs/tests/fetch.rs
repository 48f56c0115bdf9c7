//! Fetches blocks that Kubo made. In `kubo.json`, each CID is listed under its `ipfs add` options.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::http::{Method, StatusCode, Uri};
use nuthatch_ipfs::{Failure, Gateways};
use serde::Deserialize;
use sha2::{Digest, Sha256};

#[derive(Deserialize)]
struct Vectors {
    /// Each holds the numbers below 30, with a comma after each.
    files: HashMap<String, String>,
    empty: String,
    /// Each has `0.json` to `23.json`, which hold their number modulo 4, and a directory `sub`.
    directories: HashMap<String, String>,
    blocks: HashMap<String, String>,
}

static KUBO: LazyLock<Vectors> = LazyLock::new(|| serde_json::from_str(include_str!("kubo.json")).unwrap());

const TREE: &str = "--chunker=size-16 --max-file-links=2 --cid-version=1";

fn numbers() -> Vec<u8> {
    (0..30).flat_map(|i| format!("{i},").into_bytes()).collect()
}

fn true_block(cid: &str) -> Option<Vec<u8>> {
    KUBO.blocks.get(cid).map(|hex| const_hex::decode(hex).unwrap())
}

/// Serves blocks as a gateway and as a Kubo API. Returns its URL and a count of requests.
async fn serve(block: impl Fn(&str) -> Option<Vec<u8>> + Clone + Send + Sync + 'static) -> (String, Arc<AtomicUsize>) {
    let requests = Arc::new(AtomicUsize::new(0));
    let counter = requests.clone();
    let answer = move |method: Method, uri: Uri| {
        counter.fetch_add(1, Ordering::Relaxed);
        let cid = match (method.as_str(), uri.query().unwrap_or("")) {
            ("POST", query) if uri.path() == "/api/v0/block/get" => query.strip_prefix("arg="),
            ("GET", "format=raw") => uri.path().strip_prefix("/ipfs/"),
            _ => None,
        };
        std::future::ready(match cid.and_then(&block) {
            Some(block) => (StatusCode::OK, block),
            None => (StatusCode::NOT_FOUND, format!("nothing at {uri}").into_bytes()),
        })
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    (url, requests)
}

fn through(urls: &[&str]) -> Gateways {
    Gateways::new(&urls.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap()
}

async fn fetch(gateways: &Gateways, reference: &str) -> Result<Vec<u8>, Failure> {
    gateways.fetch(&reference.parse().unwrap()).await
}

#[track_caller]
fn assert_unusable(outcome: Result<Vec<u8>, Failure>, words: &str) {
    let outcome = outcome.map(|content| content.len());
    assert!(matches!(&outcome, Err(Failure::Unusable(cause)) if cause.contains(words)), "{outcome:?}");
}

#[tokio::test]
async fn every_layout_of_a_file_is_read_through_every_kind_of_url() {
    let (url, _) = serve(true_block).await;
    for path in ["", "/ipfs", "/ipfs/", "/api/v0", "/api/v0/"] {
        let gateways = through(&[&format!("{url}{path}")]);
        for (options, cid) in &KUBO.files {
            assert_eq!(fetch(&gateways, cid).await, Ok(numbers()), "{options} through {path}");
        }
        assert_eq!(fetch(&gateways, &KUBO.empty).await, Ok(Vec::new()));
    }
}

#[tokio::test]
async fn paths_lead_through_plain_and_sharded_directories() {
    let (url, requests) = serve(true_block).await;
    let gateways = through(&[&url]);
    for (options, root) in &KUBO.directories {
        for i in 0..100 {
            let found = fetch(&gateways, &format!("{root}/{i}.json")).await;
            if i < 24 {
                assert_eq!(found, Ok((i % 4).to_string().into_bytes()), "{options}");
            } else {
                assert_unusable(found, "has no entry");
            }
        }
        let inner = fetch(&gateways, &format!("{root}/sub/é a name of more than 16 bytes%25.txt")).await;
        assert_eq!(inner, Ok(b"inner".to_vec()));
        assert_unusable(fetch(&gateways, root).await, "is a directory");
        assert_unusable(fetch(&gateways, &format!("{root}/1.json/x")).await, "is not a directory");

        requests.store(0, Ordering::Relaxed);
        fetch(&gateways, &format!("{root}/7.json")).await.unwrap();
        assert_eq!(requests.load(Ordering::Relaxed), 1, "the directory is fetched once");
    }
}

#[tokio::test]
async fn a_lie_about_any_block_is_caught_and_passed_over() {
    let tamper = |mut block: Vec<u8>| {
        *block.last_mut().unwrap() ^= 1;
        block
    };
    let (honest, _) = serve(true_block).await;
    let (always, asked) = serve(move |cid| true_block(cid).map(tamper)).await;
    let (about_leaves, _) =
        serve(move |cid| true_block(cid).map(|block| if cid.starts_with("bafk") { tamper(block) } else { block }))
            .await;
    let cid = &KUBO.files[TREE];
    for liar in [&always, &about_leaves] {
        let failure = fetch(&through(&[liar]), cid).await.unwrap_err();
        assert!(failure.retry_can_help() && failure.to_string().contains("do not match the CID"), "{failure}");
        assert_eq!(fetch(&through(&[liar, &honest]), cid).await, Ok(numbers()));
    }
    assert_eq!(asked.load(Ordering::Relaxed), 2, "after one lie it is asked last");
}

#[tokio::test]
async fn silence_floods_and_refusals_are_reported_without_the_key() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let silent = format!("http://{}", listener.local_addr().unwrap());
    let (flood, _) = serve(|_| Some(vec![0; 3 << 20])).await;
    let (echo, _) = serve(|_| None).await;
    let gateways = through(&[&silent, &flood, &format!("{echo}/SeCrEtKeY/ipfs/?token=hunter22")]);
    let failure = fetch(&gateways.with_block_deadline(Duration::from_secs(1)), &KUBO.empty).await.unwrap_err();
    let words = failure.to_string();
    assert!(["no reply within", "larger than 2 MB", "HTTP 404"].iter().all(|part| words.contains(part)), "{words}");
    assert!(failure.retry_can_help() && !words.contains("SeCrEtKeY") && !words.contains("hunter22"), "{words}");
}

/// Makes blocks that are true to their CIDs but that Kubo would not write.
#[derive(Default)]
struct Author(HashMap<String, Vec<u8>>);

impl Author {
    fn put(&mut self, codec: u64, block: Vec<u8>) -> cid::Cid {
        let cid = cid::Cid::new_v1(codec, cid::multihash::Multihash::wrap(0x12, &Sha256::digest(&block)).unwrap());
        self.0.insert(cid.to_string(), block);
        cid
    }

    /// A file of `count` links to one child, which is said to have `size` bytes.
    fn repeat(&mut self, child: cid::Cid, size: u64, count: usize) -> cid::Cid {
        let field = |key: u8, value: &[u8]| {
            let mut bytes = vec![key];
            prost::encode_length_delimiter(value.len(), &mut bytes).unwrap();
            [bytes.as_slice(), value].concat()
        };
        let mut stated = vec![0x20];
        prost::encoding::encode_varint(size, &mut stated);
        let links = field(0x12, &field(0x0a, &child.to_bytes())).repeat(count);
        self.put(0x70, [links, field(0x0a, &[vec![0x08, 2], stated.repeat(count)].concat())].concat())
    }
}

#[tokio::test]
async fn a_hostile_document_is_refused_for_good() {
    let mut author = Author::default();
    let (byte, mebibyte) = (author.put(0x55, vec![1]), author.put(0x55, vec![1; 1 << 20]));
    let (largest, hundred) = (author.repeat(mebibyte, 1 << 20, 16), author.repeat(byte, 1, 100));
    let deepest = (1..16).fold(byte, |child, _| author.repeat(child, 1, 1));
    let cases = [
        (author.repeat(mebibyte, 1 << 20, 17), "the limit is 16 MiB"),
        (author.repeat(mebibyte, 1, 40), "more than 32 MiB"),
        (author.repeat(hundred, 100, 4_090), "more than 4096 blocks"),
        (author.repeat(deepest, 1, 1), "more than 16 levels"),
        (author.repeat(hundred, 99, 2), "do not add up"),
        (author.repeat(byte, u64::MAX, 2), "do not add up"),
        (author.put(0x70, vec![0xff; 9]), "is not dag-pb"),
        (author.put(0x71, vec![0xa0]), "codec 0x71"),
    ];
    let author = Arc::new(author);
    let (url, _) = serve(move |cid| author.0.get(cid).cloned()).await;
    let gateways = through(&[&url]);
    assert_eq!(fetch(&gateways, &largest.to_string()).await.map(|content| content.len()), Ok(16 << 20));
    assert_eq!(fetch(&gateways, &deepest.to_string()).await, Ok(vec![1]));
    for (cid, words) in cases {
        assert_unusable(fetch(&gateways, &cid.to_string()).await, words);
    }
}
