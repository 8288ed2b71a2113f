data "aws_partition" "current" {}
data "aws_region" "current" {}
data "aws_caller_identity" "current" {}

# ARNs are spelled out, so that a plan shows each policy in full before anything is made.
locals {
  arn = {
    for service in ["sqs", "events", "autoscaling"] : service => join(":", [
      "arn", data.aws_partition.current.partition, service,
      data.aws_region.current.region, data.aws_caller_identity.current.account_id,
    ])
  }
  queue_arn = "${local.arn.sqs}:${aws_sqs_queue.notices.name}"
  rule_arns = [for rule in aws_cloudwatch_event_rule.notices : "${local.arn.events}:rule/${rule.name}"]
}

resource "aws_sqs_queue" "notices" {
  name = var.name
  # Four days: a notice of maintenance is still of use after a long outage.
  message_retention_seconds  = 345600
  visibility_timeout_seconds = 30
  # EventBridge cannot write to a queue under the AWS-managed KMS key.
  sqs_managed_sse_enabled = true
  redrive_policy = jsonencode({
    deadLetterTargetArn = "${local.arn.sqs}:${aws_sqs_queue.dead_letters.name}"
    # An outage spends no receives. An unreadable message gets here in under four hours.
    maxReceiveCount = 20
  })
  tags = var.tags
}

resource "aws_sqs_queue" "dead_letters" {
  name                      = "${var.name}-dead-letters"
  message_retention_seconds = 1209600
  sqs_managed_sse_enabled   = true
  tags                      = var.tags
}

resource "aws_sqs_queue_policy" "notices" {
  queue_url = aws_sqs_queue.notices.url
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      {
        Sid       = "OwnRulesSend"
        Effect    = "Allow"
        Principal = { Service = "events.amazonaws.com" }
        Action    = "sqs:SendMessage"
        Resource  = local.queue_arn
        Condition = { ArnEquals = { "aws:SourceArn" = local.rule_arns } }
      },
      # Without this, any role in the account that has sqs:SendMessage could drain a node.
      {
        Sid       = "NobodyElseSends"
        Effect    = "Deny"
        Principal = "*"
        Action    = "sqs:SendMessage"
        Resource  = local.queue_arn
        Condition = {
          ArnNotEquals = merge(
            { "aws:SourceArn" = local.rule_arns },
            length(var.other_sender_arns) > 0 ? { "aws:PrincipalArn" = var.other_sender_arns } : {},
          )
        }
      },
    ]
  })
}
