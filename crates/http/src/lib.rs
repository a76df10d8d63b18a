//! What the clients of the hub and of a probed server share: TLS, proxies, redirects and the waits
//! that a busy server asks for.

use std::{env, sync::Arc, time::Duration};

use ureq::{
    Agent, Body, Proxy,
    config::ConfigBuilder,
    http::{Response, StatusCode, Uri},
    tls::{Certificate, RootCerts, TlsConfig},
    typestate::AgentScope,
};

/// It trusts the system's certificates, so that a company's own mirror or proxy works.
pub fn agent() -> ConfigBuilder<AgentScope> {
    let system = rustls_native_certs::load_native_certs().certs;
    let roots: Vec<_> = system.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    #[expect(deprecated, reason = "the other provider, aws-lc, takes minutes to compile")]
    let crypto = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(Arc::new(crypto));
    Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("tpgate/", env!("CARGO_PKG_VERSION")))
        .proxy(Proxy::try_from_env().and_then(with_exceptions))
        .http_status_as_error(false)
        .timeout_resolve(Some(Duration::from_secs(10)))
        .timeout_connect(Some(Duration::from_secs(10)))
}

/// Reads `NO_PROXY` as curl and Python do: spaces are ignored, and a domain covers its subdomains.
/// By itself, ureq would send those hosts through the proxy.
fn with_exceptions(proxy: Proxy) -> Option<Proxy> {
    let mut builder = Proxy::builder(proxy.protocol()).host(proxy.host()).port(proxy.port());
    builder = proxy.username().into_iter().fold(builder, |it, name| it.username(name));
    builder = proxy.password().into_iter().fold(builder, |it, word| it.password(word));
    let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
    let exceptions = variable("NO_PROXY").or_else(|| variable("no_proxy")).unwrap_or_default();
    for host in exceptions.split(',').map(|host| host.trim().trim_start_matches('.')) {
        builder = builder.no_proxy(host).no_proxy(&format!(".{host}"));
    }
    builder.build().ok()
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// How long the server asks a client to wait, as a number of seconds or until a date.
pub fn retry_after(response: &Response<Body>) -> Option<Duration> {
    let limit = header(response, "ratelimit").and_then(rate_limit_reset);
    if limit.is_some() && response.status() == StatusCode::TOO_MANY_REQUESTS {
        return limit;
    }
    let text = header(response, "retry-after")?;
    text.parse().ok().map(Duration::from_secs).or_else(|| {
        let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok()?;
        date.duration_since(jiff::Timestamp::now()).try_into().ok()
    })
}

/// The wait in a header such as `"resolvers";r=0;t=55`, if no request remains.
fn rate_limit_reset(header: &str) -> Option<Duration> {
    let pairs = || header.split([';', ',']).filter_map(|part| part.split_once('='));
    let number = |key| pairs().find(|pair| pair.0.trim() == key)?.1.trim().parse::<u64>().ok();
    // The seconds are rounded down, so one more is waited.
    Some(Duration::from_secs(number("t")?.saturating_add(1))).filter(|_| number("r") == Some(0))
}

pub fn origin(url: &Uri) -> (Option<&str>, Option<String>, u16) {
    let usual_port = if url.scheme_str() == Some("https") { 443 } else { 80 };
    (url.scheme_str(), url.host().map(str::to_lowercase), url.port_u16().unwrap_or(usual_port))
}

/// Where a reply to a request for `from` redirects to, if it does.
pub fn redirect(from: &Uri, response: &Response<Body>) -> Option<Uri> {
    let to = header(response, "location").filter(|_| response.status().is_redirection())?;
    let (scheme, host) = (from.scheme_str()?, from.authority()?);
    let to = match to {
        _ if to.starts_with("//") => format!("{scheme}:{to}"),
        _ if to.starts_with('/') => format!("{scheme}://{host}{to}"),
        _ if to.split('?').next()?.contains("://") => to.to_owned(),
        _ => format!("{scheme}://{host}{}/{to}", from.path().rsplit_once('/')?.0),
    };
    to.parse().ok()
}
