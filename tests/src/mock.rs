//! A web service on loopback whose answers a test writes.

use std::sync::{Arc, Mutex};

use axum::http::{StatusCode, Uri};
use tokio::runtime::Runtime;

pub struct Mock {
    pub url: String,
    requests: Arc<Mutex<Vec<String>>>,
    _runtime: Runtime,
}

impl Mock {
    /// `answer` takes the path with its query, and the body. It gives a status and a body, and may block.
    pub fn serve(answer: impl Fn(&str, &str) -> (u16, String) + Send + Sync + 'static) -> Self {
        Self::serve_on(0, answer)
    }

    /// For a `port` that a stored nest names. It waits while another socket has that port.
    pub fn serve_on(port: u16, answer: impl Fn(&str, &str) -> (u16, String) + Send + Sync + 'static) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.expect("a runtime starts");
        let mut listener = None;
        crate::wait_until("the port is free", || {
            listener = runtime.block_on(tokio::net::TcpListener::bind(("127.0.0.1", port))).ok();
            listener.is_some()
        });
        let listener = listener.expect("it is bound");
        let url = format!("http://{}", listener.local_addr().expect("it is bound"));
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let (answer, seen) = (Arc::new(answer), requests.clone());
        let respond = move |uri: Uri, body: String| {
            seen.lock().expect("no holder panics").push(uri.to_string());
            let answer = answer.clone();
            async move {
                let answered = tokio::task::spawn_blocking(move || answer(&uri.to_string(), &body)).await;
                let (status, body) = answered.unwrap_or_else(|cause| (500, cause.to_string()));
                (StatusCode::from_u16(status).expect("the status is valid"), body)
            }
        };
        let routes = axum::Router::new().fallback(respond);
        runtime.spawn(async { axum::serve(listener, routes).await.expect("the server runs until it is dropped") });
        Self { url, requests, _runtime: runtime }
    }

    /// The paths that were asked for since this was last called.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut *self.requests.lock().expect("no holder panics"))
    }
}
