//! Which web pages may call the server.
//!
//! Bodies are read whatever their `Content-Type`, so a browser would send one from any page without
//! a preflight. CORS headers alone only hide the answer; the request has to be refused.

use std::future;
use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::header::{HOST, ORIGIN, RETRY_AFTER};
use axum::http::{HeaderValue, Uri};
use axum::middleware::map_request;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use super::track::{CACHE, REQUEST_ID};
use crate::api::error::ApiError;
use crate::server::error;

/// Refuses cross-origin requests unless their origin is `listed`. `trusts_loopback` means that the server
/// has no key, and is protected only by listening on loopback.
pub fn guard(mut routes: Router, listed: &[HeaderValue], trusts_loopback: bool) -> Router {
    if !listed.is_empty() {
        // Only origins that passed the check below get this far.
        let cors = CorsLayer::new()
            .allow_origin(AllowOrigin::mirror_request())
            .allow_methods(AllowMethods::mirror_request())
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers([RETRY_AFTER, REQUEST_ID, CACHE]);
        routes = routes.layer(cors);
    }
    let listed: Arc<[HeaderValue]> = listed.into();
    routes.layer(map_request(move |request: Request| {
        future::ready(check(&request, &listed, trusts_loopback).map(|()| request))
    }))
}

fn check(request: &Request, listed: &[HeaderValue], loopback: bool) -> Result<(), ApiError> {
    let Some(origin) = request.headers().get(ORIGIN) else { return Ok(()) };
    let text = String::from_utf8_lossy(origin.as_bytes());
    let own = text.split_once("://").zip(request.headers().get(HOST)).is_some_and(
        |((_, authority), host)| authority.as_bytes().eq_ignore_ascii_case(host.as_bytes()),
    );
    // DNS rebinding: any site can resolve its name to loopback, and would then pass for our origin.
    let own = own && (!loopback || is_literal(&text));
    if own || listed.iter().any(|allowed| allowed == "*" || allowed == origin) {
        return Ok(());
    }
    Err(error::foreign_origin(&text))
}

/// Whether the origin's host is `localhost` or an IP address, neither of which DNS can redirect.
fn is_literal(origin: &str) -> bool {
    let uri = origin.parse::<Uri>().unwrap_or_default();
    let host = uri.host().unwrap_or_default();
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}
