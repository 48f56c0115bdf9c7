//! Serves a provider on loopback, over HTTP and WebSocket, at any path.

use std::convert::Infallible;
use std::io::Write;
use std::sync::{Arc, LazyLock};

use axum::body::Body;
use axum::extract::State;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::response::Response;
use axum::routing::post;
use axum::serve::ListenerExt;
use bytes::Bytes;
use tokio::runtime::Runtime;

use crate::provider::Provider;
use crate::{Behaviour, Chain, Traffic};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().expect("a runtime starts")
});

pub struct Endpoint {
    pub url: String,
    provider: Arc<Provider>,
    server: tokio::task::JoinHandle<()>,
}

impl Chain {
    pub fn serve(&self, behaviour: Behaviour) -> Endpoint {
        let (traffic, rng, recent) =
            (Traffic::default().into(), fastrand::Rng::with_seed(self.id).into(), Default::default());
        let provider = Arc::new(Provider { chain: self.clone(), behaviour: behaviour.into(), traffic, rng, recent });
        let listener =
            RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).expect("loopback has a free port");
        let url = format!("http://{}", listener.local_addr().expect("it is bound"));
        let upgrade =
            async |State(provider), upgrade: WebSocketUpgrade| upgrade.on_upgrade(|socket| converse(provider, socket));
        let routes = axum::Router::new().fallback(post(respond).get(upgrade)).with_state(provider.clone());
        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        let server =
            RUNTIME.spawn(async { axum::serve(listener, routes).await.expect("the server runs until it is dropped") });
        Endpoint { url, provider, server }
    }
}

impl Endpoint {
    pub fn behave(&self, change: impl FnOnce(&mut Behaviour)) {
        change(&mut self.provider.behaviour.lock().expect("no holder panics"));
    }

    pub fn traffic(&self) -> Traffic {
        self.provider.traffic.lock().expect("no holder panics").clone()
    }

    /// The traffic since this was last called.
    pub fn take_traffic(&self) -> Traffic {
        std::mem::take(&mut self.provider.traffic.lock().expect("no holder panics"))
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.server.abort();
    }
}

async fn respond(State(provider): State<Arc<Provider>>, request: Bytes) -> Response {
    let (latency, gzip) =
        provider.behaviour.lock().map(|behaviour| (behaviour.latency, behaviour.gzip)).expect("no holder panics");
    let (status, mut chunks) = provider.answer(&request);
    if !latency.is_zero() {
        tokio::time::sleep(latency).await;
    }
    let mut response = Response::builder().status(status).header("content-type", "application/json");
    if gzip {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        chunks = vec![
            encoder.write_all(&chunks.concat()).and_then(|()| encoder.finish()).expect("memory can be written").into(),
        ];
        response = response.header("content-encoding", "gzip");
    }
    let length: usize = chunks.iter().map(Bytes::len).sum();
    let body = if length < 8192 * chunks.len() {
        chunks.concat().into()
    } else {
        Body::from_stream(futures_util::stream::iter(chunks.into_iter().map(Ok::<_, Infallible>)))
    };
    response.header("content-length", length).body(body).expect("the headers are valid")
}

async fn converse(provider: Arc<Provider>, mut socket: WebSocket) {
    let (mut heads, mut is_subscribed) = (provider.chain.heads.subscribe(), false);
    loop {
        let reply = tokio::select! {
            message = socket.recv() => {
                let Some(Ok(Message::Text(request))) = message else { return };
                is_subscribed |= request.contains("eth_subscribe");
                let stray_every = provider.behaviour.lock().expect("no holder panics").stray_every;
                if stray_every.is_some_and(|every| provider.traffic.lock().expect("no holder panics").requests % every == every - 1) {
                    let _ = socket.send(Message::text(r#"{"notice":"Upgrade your plan."}"#)).await;
                }
                String::from_utf8_lossy(&provider.answer(request.as_bytes()).1.concat()).into_owned()
            }
            Ok(()) = heads.changed(), if is_subscribed => r#"{"jsonrpc":"2.0","method":"eth_subscription","params":{"subscription":"0x1","result":{}}}"#.to_owned(),
        };
        if socket.send(Message::text(reply)).await.is_err() {
            return;
        }
    }
}
