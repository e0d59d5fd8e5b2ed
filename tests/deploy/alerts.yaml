# For `promtool test rules`, once test_monitoring.py has filled in the release's job and its config's digest.
rule_files: [rules.yaml]
tests:
  - name: the ratio leaves out slow callers, observed limits and other workloads
    interval: 1m
    input_series:
      - {series: 'sidecar_requests_total{OWN, upstream="orders", route="bad", code="200"}', values: 0+90x30}
      - {series: 'sidecar_requests_total{OWN, upstream="orders", route="bad", code="504"}', values: 0+10x30}
      - {series: 'sidecar_timeouts_total{OWN, upstream="orders", route="bad", mode="enforce"}', values: 0+10x30}
      - {series: 'sidecar_requests_total{OWN, route="good"}', values: 0+100x30}
      - {series: 'sidecar_timeouts_total{OWN, route="good", mode="enforce"}', values: 0+4x30}
      - {series: 'sidecar_timeouts_total{OWN, route="good", mode="observe"}', values: 0+50x30}
      - {series: 'sidecar_timeouts_total{OWN, route="good", mode="enforce", cause="slow_caller"}', values: 0+40x30}
      - {series: 'sidecar_requests_total{job="other"}', values: 0+10x30}
      - {series: 'sidecar_timeouts_total{job="other", mode="enforce"}', values: 0+10x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: SidecarTimeoutRatioHigh}
      - eval_time: 15m
        alertname: SidecarTimeoutRatioHigh
        exp_alerts:
          - exp_labels: {job: shop/orders-sidecar, upstream: orders, route: bad, severity: warning}
            exp_annotations:
              summary: 10% of bad on orders times out
              description: &slow The upstream or something that it calls is slow, or a limit is too short. The log names the cause and the culprit.

  - name: timeouts further in add to the sidecar's own
    interval: 1m
    input_series:
      - {series: 'sidecar_requests_total{OWN, upstream="orders", route="bad"}', values: 0+100x30}
      - {series: 'sidecar_timeouts_total{OWN, upstream="orders", route="bad", mode="enforce", cause="response_timeout"}', values: 0+1x30}
      - {series: 'sidecar_inner_timeouts_total{OWN, upstream="orders", route="bad"}', values: 0+2x30}
      - {series: 'sidecar_call_timeouts_total{OWN, upstream="orders", route="bad"}', values: 0+4x30}
    alert_rule_test:
      - eval_time: 15m
        alertname: SidecarTimeoutRatioHigh
        exp_alerts:
          - exp_labels: {job: shop/orders-sidecar, upstream: orders, route: bad, severity: warning}
            exp_annotations: {summary: 7% of bad on orders times out, description: *slow}

  - name: shedding counts against all of an upstream's requests, and other failures do not
    interval: 1m
    input_series:
      - {series: 'sidecar_requests_total{OWN, upstream="orders", route="a"}', values: 0+50x30}
      - {series: 'sidecar_requests_total{OWN, upstream="orders", route="b"}', values: 0+50x30}
      - {series: 'sidecar_failures_total{OWN, upstream="orders", route="a", cause="shed"}', values: 0+20x30}
      - {series: 'sidecar_requests_total{OWN, upstream="stock"}', values: 0+1000x30}
      - {series: 'sidecar_failures_total{OWN, upstream="stock", cause="shed"}', values: 0+5x30}
      - {series: 'sidecar_failures_total{OWN, upstream="stock", cause="caller_gone"}', values: 0+500x30}
    alert_rule_test:
      - {eval_time: 4m, alertname: SidecarShedding}
      - eval_time: 10m
        alertname: SidecarShedding
        exp_alerts:
          - exp_labels: {job: shop/orders-sidecar, upstream: orders, severity: warning}
            exp_annotations:
              summary: 20% of the requests to orders are shed
              description: The upstream has more work than it can do in time, or has stopped answering. The shed lines in the log name the routes.

  - name: a late write counts from the very first, and a late read or error never does
    interval: 1m
    input_series:
      - {series: 'sidecar_late_replies_total{OWN, route="POST /orders", code="201"}', values: _x5 1x34 2x40}
      - {series: 'sidecar_late_replies_total{OWN, route="cart", code="200", grpc_status="0"}', values: _x5 1x80}
      - {series: 'sidecar_late_replies_total{OWN, route="POST /pay", code="500"}', values: 1+1x80}
      - {series: 'sidecar_late_replies_total{OWN, route="/shop.Orders/Pay", code="200", grpc_status="4"}', values: 1+1x80}
      - {series: 'sidecar_late_replies_total{OWN, route="/shop.Orders/Get", code="200", grpc_status="0"}', values: 1+1x80}
      - {series: 'sidecar_late_replies_total{OWN, route="GET /orders", code="200"}', values: 1+1x80}
      - {series: 'sidecar_late_replies_total{OWN, route="search (v1.2)", code="200"}', values: 1+1x80}
    promql_expr_test:
      - {eval_time: 4m, expr: &late 'count by (route) (ALERTS{alertname="SidecarLateWriteSucceeded"})'}
      - eval_time: 6m
        expr: *late
        exp_samples: [{labels: '{route="POST /orders"}', value: 1}, {labels: '{route="cart"}', value: 1}]
      - {eval_time: 30m, expr: *late}
      - {eval_time: 42m, expr: *late, exp_samples: [{labels: '{route="POST /orders"}', value: 1}]}
      - {eval_time: 70m, expr: *late}

  - name: a rejected config fires until it is mended
    interval: 1m
    input_series:
      - {series: 'sidecar_config_reloads_total{OWN, pod="stuck", result="rejected"}', values: 0 0 1x60}
      - {series: 'sidecar_config_info{OWN, pod="stuck", digest="old", version="1"}', values: 1x62}
      - {series: 'sidecar_config_reloads_total{OWN, pod="mended", result="rejected"}', values: 0 0 1x60}
      - {series: 'sidecar_config_info{OWN, pod="mended", digest="RELEASED", version="1"}', values: 1x62}
      - {series: 'sidecar_config_reloads_total{OWN, pod="fine", result="rejected"}', values: 0x62}
      - {series: 'sidecar_config_info{OWN, pod="fine", digest="edited", version="1"}', values: 1x62}
    promql_expr_test:
      - eval_time: 10m
        expr: &rejected 'count by (pod) (ALERTS{alertname="SidecarConfigRejected", alertstate="firing"})'
        exp_samples: [{labels: '{pod="stuck"}', value: 1}, {labels: '{pod="mended"}', value: 1}]
      - {eval_time: 60m, expr: *rejected, exp_samples: [{labels: '{pod="stuck"}', value: 1}]}

  - name: lag must last
    interval: 1m
    input_series:
      - {series: 'sidecar_loop_lag_seconds{OWN, pod="starved"}', values: 0.25x10}
      - {series: 'sidecar_loop_lag_seconds{OWN, pod="blip"}', values: 0x6 0.5 0.5 0 0}
    alert_rule_test:
      - eval_time: 8m
        alertname: SidecarLoopLagHigh
        exp_alerts:
          - exp_labels: {job: shop/orders-sidecar, pod: starved, severity: warning}
            exp_annotations:
              summary: Deadlines in starved fire up to 250ms late
              description: The sidecar is short of CPU. Remove its CPU limit, raise its request, or add pods.

  - name: a certificate is late by its days and by its lifetime
    interval: 1m
    input_series:
      - {series: 'sidecar_certificate_expiry_timestamp_seconds{OWN, key="6 days of 90"}', values: 518400x10}
      - {series: 'sidecar_certificate_lifetime_seconds{OWN, key="6 days of 90"}', values: 7776000x10}
      - {series: 'sidecar_certificate_expiry_timestamp_seconds{OWN, key="10 days of 90"}', values: 864000x10}
      - {series: 'sidecar_certificate_lifetime_seconds{OWN, key="10 days of 90"}', values: 7776000x10}
      - {series: 'sidecar_certificate_expiry_timestamp_seconds{OWN, key="9 hours of 24"}', values: 32400x10}
      - {series: 'sidecar_certificate_lifetime_seconds{OWN, key="9 hours of 24"}', values: 86400x10}
      - {series: 'sidecar_certificate_expiry_timestamp_seconds{OWN, key="expired"}', values: 0x10}
      - {series: 'sidecar_certificate_lifetime_seconds{OWN, key="expired"}', values: 86400x10}
    promql_expr_test:
      - eval_time: 8m
        expr: 'count by (key) (ALERTS{alertname="SidecarCertificateExpiring", alertstate="firing"})'
        exp_samples: [{labels: '{key="6 days of 90"}', value: 1}, {labels: '{key="expired"}', value: 1}]
