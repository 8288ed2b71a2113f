output "queue_url" {
  description = "The chart's queueUrl."
  value       = aws_sqs_queue.notices.url
}

output "dead_letter_queue_url" {
  description = "Where a message goes that could never be handled."
  value       = aws_sqs_queue.dead_letters.url
}

output "policy_arn" {
  description = "To attach to a role of your own."
  value       = aws_iam_policy.handler.arn
}

output "role_arn" {
  description = "With IRSA, the chart's aws.roleArn. Null if no role was asked for."
  value       = one(aws_iam_role.handler[*].arn)
}
