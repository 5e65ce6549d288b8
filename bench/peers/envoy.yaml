# One hop of Envoy, with HTTP/2 to the next. jwt_authn verifies the capability and caches it, and a request has a route
# only if its claims name that host's sandbox, generation and port.
static_resources:
  listeners:
  - address: {socket_address: {address: 127.0.0.1, port_value: @LISTEN@}}
    filter_chains:
    - transport_socket:
        name: tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
          common_tls_context:
            alpn_protocols: [h2, http/1.1]
            tls_certificates: [{certificate_chain: {filename: @DIR@/up/tls/cert.pem}, private_key: {filename: @DIR@/up/tls/key.pem}}]
      filters:
      - name: http
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: hop
          generate_request_id: false
          strip_any_host_port: true
          upgrade_configs: [{upgrade_type: websocket}]
          http2_protocol_options: {allow_connect: true}
          http_filters:
          - name: envoy.filters.http.jwt_authn
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication
              providers:
                control:
                  local_jwks: {inline_string: '{"keys": [{"kty": "OKP", "crv": "Ed25519", "alg": "EdDSA", "x": "@KEY@"}]}'}
                  from_headers: [{name: hatchway-token}]
                  forward: @IS_INGRESS@
                  payload_in_metadata: claims
                  clear_route_cache: true
                  jwt_cache_config: {jwt_cache_size: 100000}
              rules: [{match: {prefix: /}, requires: {provider_name: control}}]
          - name: router
            typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router, dynamic_stats: false}
          route_config:
            virtual_hosts:
@EACH@
            - name: @HOST@
              domains: [@HOST@]
              routes:
              - route: {cluster: @CLUSTER@, timeout: 0s}
                match:
                  prefix: /
                  dynamic_metadata:
                  - {filter: envoy.filters.http.jwt_authn, path: [{key: claims}, {key: execution}, {key: sandbox}, {key: id}], value: {string_match: {exact: @ID@}}}
                  - {filter: envoy.filters.http.jwt_authn, path: [{key: claims}, {key: execution}, {key: generation}], value: {double_match: {exact: @GENERATION@}}}
                  - {filter: envoy.filters.http.jwt_authn, path: [{key: claims}, {key: purpose}, {key: port}], value: {double_match: {exact: @PORT@}}}
              - {match: {prefix: /}, direct_response: {status: 409}}
@END@
  clusters:
  - name: gateway
    circuit_breakers: &unlimited {thresholds: [{max_connections: 100000, max_pending_requests: 100000, max_requests: 100000}]}
    load_assignment: {cluster_name: gateway, endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: @GATEWAY@}}}}]}]}
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config: {http2_protocol_options: {allow_connect: true}}
    transport_socket:
      name: tls
      typed_config: {"@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext}
@EACH@
  - name: app-@PORT@
    circuit_breakers: *unlimited
    load_assignment: {cluster_name: app-@PORT@, endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: @PORT@}}}}]}]}
@END@
