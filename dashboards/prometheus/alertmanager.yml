route:
  receiver: webhook
  group_by: [alertname, job, budget]
  group_wait: 10s
  group_interval: 5m
  repeat_interval: 12h

# An empty budget needs no warning that it is about to be.
inhibit_rules:
  - source_matchers: ['alertname=~"LanemeterBudget(Empty|Paused)"']
    target_matchers: ['alertname=~"LanemeterBudget.+"', 'severity="warning"']
    equal: [job, budget, run]
  # The same, for a budget of `serve` that has paused a run.
  - source_matchers: ['alertname="LanemeterBudgetPaused"']
    target_matchers: ['alertname=~"LanemeterBudget.+"', 'severity="warning"', 'run=""']
    equal: [job, budget]

receivers:
  - name: webhook
    webhook_configs:
      - url: http://host.docker.internal:5001/alerts # put your receiver here

  # For Slack: uncomment this, mount the file that holds the webhook's URL, and set the route's receiver to slack.
  # - name: slack
  #   slack_configs:
  #     - api_url_file: /etc/alertmanager/slack-url
  #       send_resolved: true
  #       title: "{{ .CommonLabels.alertname }} is {{ .Status }}"
  #       text: "{{ range .Alerts }}{{ .Annotations.summary }}\n{{ end }}"
